//! Chooses a mapping's queues by name, by glob or by team.

use std::collections::BTreeSet;

use fancy_regex::{Regex, escape};

use super::{Layout, suggest};
use crate::problem::Problem;

/// `*` stands for any text, and `?` for one character.
fn glob(pattern: &str) -> Option<Regex> {
    let piece = |c: char| match c {
        '*' => ".*".into(),
        '?' => ".".into(),
        _ => escape(&c.to_string()).into_owned(),
    };
    let is_glob = pattern.contains(['*', '?']);
    Regex::new(&format!("(?s)^{}$", pattern.chars().map(piece).collect::<String>())).ok().filter(|_| is_glob)
}

impl Layout {
    /// The queues that match any of the patterns, or all of them if there is none, and that belong to the team.
    pub fn select(&self, patterns: &[String], team: Option<&str>) -> Result<BTreeSet<String>, Problem> {
        let names = || self.queues.keys().map(String::as_str);
        let mut chosen = if patterns.is_empty() { names().collect() } else { BTreeSet::new() };
        for pattern in patterns {
            let matched: Vec<_> = match self.queues.get_key_value(pattern) {
                Some((name, _)) => vec![name.as_str()],
                None => glob(pattern).map_or_else(Vec::new, |glob| {
                    names().filter(|name| glob.is_match(name).unwrap_or(false)).collect()
                }),
            };
            if matched.is_empty() {
                let remedy = "use its RabbitMQ name, or a glob in quotes, such as 'billing.*'";
                let cause = format!("the mapping has no queue {pattern:?}");
                return Err(Problem::new(cause, suggest(pattern, names(), remedy.into())));
            }
            chosen.extend(matched);
        }
        if let Some(team) = team {
            chosen.retain(|name| self.queues[*name].team.as_deref() == Some(team));
            if chosen.is_empty() {
                let teams = self.queues.values().filter_map(|queue| queue.team.as_deref()).filter(|name| *name != team);
                let which = if patterns.is_empty() { "no queue" } else { "none of those queues" };
                let remedy = suggest(team, teams, "set team: on its queues in the mapping".into());
                return Err(Problem::new(format!("{which} belongs to the team {team:?}"), remedy));
            }
        }
        Ok(chosen.into_iter().map(Into::into).collect())
    }
}

#[cfg(test)]
mod tests {
    use crate::mapping::tests::layout;

    #[test]
    fn a_name_wins_over_a_glob_and_a_team_narrows_either() {
        let layout =
            layout("queues: {a.1: {team: red}, a.2: {team: blue}, ax1: {}, 'b*': {}, b1: {team: red}, (c): {}}");
        let select = |patterns: &str, team| {
            let patterns: Vec<_> = patterns.split_whitespace().map(String::from).collect();
            layout.select(&patterns, team).map(|names| Vec::from_iter(names).join(" ")).map_err(|why| why.to_string())
        };
        assert_eq!(select("a.*", None).unwrap(), "a.1 a.2");
        assert_eq!(select("a?1 a.1 (*", None).unwrap(), "(c) a.1 ax1");
        assert_eq!(select("b*", None).unwrap(), "b*");
        assert_eq!(select("", Some("red")).unwrap(), "a.1 b1");
        assert_eq!(select("a*", Some("red")).unwrap(), "a.1");
        assert!(select("a.* z*", None).unwrap_err().contains(r#"no queue "z*""#));
        assert!(select("", Some("bleu")).unwrap_err().contains("blue"));
    }
}
