//! The tags that topics and queues get, and what AWS allows in them.

use super::{Layout, Queue, Tags};
use crate::problem::Problem;

const MAX_TAGS: usize = 50;
const MAX_KEY_CHARS: usize = 128;
const MAX_VALUE_CHARS: usize = 256;

fn is_tag_char(c: char) -> bool {
    c.is_alphanumeric() || " _.:/=+-@".contains(c)
}

impl Layout {
    /// The queue's own tags beat its team, which beats `aws.tags`. A team's name may have what a tag may not.
    pub fn tags_of(&self, queue: &Queue) -> Tags {
        let legal =
            |team: &String| team.chars().take(MAX_VALUE_CHARS).map(|c| if is_tag_char(c) { c } else { '-' }).collect();
        let team = queue.team.iter().map(|team| ("team".to_owned(), legal(team)));
        self.tags.clone().into_iter().chain(team).chain(queue.tags.clone()).collect()
    }
}

/// Why AWS would refuse these tags on one resource.
pub(super) fn refusal(tags: &Tags) -> Option<Problem> {
    let fits = |text: &str, limit| text.chars().count() <= limit && text.chars().all(is_tag_char);
    let illegal = tags.iter().find(|(key, value)| {
        key.is_empty()
            || key.to_lowercase().starts_with("aws:")
            || !fits(key, MAX_KEY_CHARS)
            || !fits(value, MAX_VALUE_CHARS)
    });
    let remedy = format!(
        "use letters, digits, spaces and _ . : / = + - @, up to {MAX_KEY_CHARS} in a key and {MAX_VALUE_CHARS} in a value; no key may start with aws:"
    );
    let too_many = || Problem::new(format!("these come to {} tags", tags.len()), format!("AWS allows {MAX_TAGS}"));
    illegal
        .map(|(key, _)| Problem::new(format!("AWS does not allow the tag {key:?}"), remedy))
        .or((tags.len() > MAX_TAGS).then(too_many))
}
