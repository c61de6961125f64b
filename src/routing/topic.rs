//! Topic patterns. All branches of the trie advance together, word by word, so the time is
//! bounded by words × nodes however many `#` a pattern has.

use std::collections::HashMap;

/// The words of a key or pattern. The empty key has none.
pub fn words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

pub fn is_wildcard(word: &str) -> bool {
    word == "*" || word == "#"
}

pub fn has_wildcard(pattern: &str) -> bool {
    pattern.split('.').any(is_wildcard)
}

#[derive(Debug, Default)]
struct Node {
    words: HashMap<Vec<u8>, usize>,
    star: Option<usize>,
    hash: Option<usize>,
    /// Reached through `#`, so it also stays in play on any word.
    repeats: bool,
    destinations: Vec<usize>,
}

#[derive(Debug, Default)]
pub struct Trie {
    nodes: Vec<Node>,
}

impl Trie {
    pub fn insert(&mut self, pattern: &str, destination: usize) {
        if self.nodes.is_empty() {
            self.nodes.push(Node::default());
        }
        let mut at = 0;
        for word in words(pattern) {
            let fresh = self.nodes.len();
            let node = &mut self.nodes[at];
            at = match word {
                "*" => *node.star.get_or_insert(fresh),
                "#" => *node.hash.get_or_insert(fresh),
                _ => *node.words.entry(word.into()).or_insert(fresh),
            };
            if at == fresh {
                self.nodes.push(Node { repeats: word == "#", ..Node::default() });
            }
        }
        self.nodes[at].destinations.push(destination);
    }

    /// Adds the destination of every pattern that matches the key.
    pub fn collect(&self, key: &[u8], found: &mut Vec<usize>) {
        if self.nodes.is_empty() {
            return;
        }
        let (mut current, mut next) = (Vec::new(), Vec::new());
        self.enter(0, &mut current);
        for word in key.split(|&byte| byte == b'.').filter(|_| !key.is_empty()) {
            for at in current.drain(..) {
                let node = &self.nodes[at];
                let steps = [node.words.get(word).copied(), node.star, node.repeats.then_some(at)];
                steps.into_iter().flatten().for_each(|step| self.enter(step, &mut next));
            }
            next.sort_unstable();
            next.dedup();
            std::mem::swap(&mut current, &mut next);
        }
        found.extend(current.iter().flat_map(|&at| &self.nodes[at].destinations));
    }

    /// Puts a node in play, with those that follow it through a `#` that takes no word.
    fn enter(&self, node: usize, in_play: &mut Vec<usize>) {
        in_play.extend(std::iter::successors(Some(node), |&at| self.nodes[at].hash));
    }
}
