//! The applied state, kept in the arguments of bindings from hopgate's state exchange to itself.
//!
//! Each revision is one JSON document, cut into parts that fit an AMQP frame. A part's routing key
//! is `REVISION.HASH.INDEX.COUNT`. A reader takes the highest revision that has all its parts, and a
//! writer removes older ones last, so an interrupted write changes nothing. Every other
//! routing key is a mark.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::json;

use super::{admin::Admin, management::Management};
use crate::{
    plan::{Applied, Bind, FORMAT, Mark, Names, Snapshot},
    problem::Problem,
    topology::{Arguments, BindingInfo},
};

const PART_BYTES: usize = 60_000;
const DATA: &str = "x-hopgate-data";
const VERSION: &str = "x-hopgate-format";

#[derive(Deserialize)]
struct Key {
    routing_key: String,
}

/// A revision's number, hash and count of parts.
type Revision<'a> = (u64, &'a str, usize);

fn part(key: &str) -> Option<(Revision<'_>, usize)> {
    let [revision, hash, index, count] = key.split('.').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(((revision.parse().ok()?, hash, count.parse().ok()?), index.parse().ok()?))
}

/// The newest revision that has all its parts, or `None` if nothing has been applied.
fn newest<'a>(keys: impl Iterator<Item = &'a str>) -> anyhow::Result<Option<Revision<'a>>> {
    let mut parts: BTreeMap<_, usize> = BTreeMap::new();
    keys.filter_map(part).for_each(|(revision, _)| *parts.entry(revision).or_default() += 1);
    match parts.iter().rfind(|((_, _, count), found)| count == *found) {
        Some((revision, _)) => Ok(Some(*revision)),
        None if parts.keys().all(|(number, ..)| *number == 1) => Ok(None),
        None => bail!(Problem::new(
            "the applied state is incomplete",
            "try again; if it stays so, restore the state exchange's bindings from a definitions export"
        )),
    }
}

fn marks<'a>(keys: impl Iterator<Item = &'a str>) -> BTreeSet<Mark> {
    keys.filter(|key| part(key).is_none()).map(|key| Mark(key.into())).collect()
}

pub struct Store<'a> {
    pub(super) names: &'a Names,
    pub(super) management: &'a Management,
    pub(super) admin: &'a Admin,
}

impl Store<'_> {
    async fn bindings<T: serde::de::DeserializeOwned>(&self, columns: Option<&str>) -> anyhow::Result<Vec<T>> {
        Ok(self.management.bindings_from(&self.names.state(), columns).await?.unwrap_or_default())
    }

    /// A cheap look at whether `load` would give anything else.
    pub async fn has_changed(&self, known: &Snapshot) -> anyhow::Result<bool> {
        let keys: Vec<Key> = self.bindings(Some("routing_key")).await?;
        let keys = keys.iter().map(|key| key.routing_key.as_str());
        let (revision, hash, _) = newest(keys.clone())?.unwrap_or_default();
        Ok((revision, hash) != (known.revision, &known.hash) || revision > 0 && marks(keys) != known.marks)
    }

    pub async fn load(&self) -> anyhow::Result<Snapshot> {
        Self::read(&self.bindings(None).await?)
    }

    /// The state in a list of the state exchange's bindings.
    pub fn read(bindings: &[BindingInfo]) -> anyhow::Result<Snapshot> {
        let keys = bindings.iter().map(|binding| binding.routing_key.as_str());
        let Some(revision) = newest(keys.clone())? else {
            return Ok(Snapshot::default());
        };
        let mut parts = BTreeMap::new();
        for binding in bindings {
            if let Some((_, index)) = part(&binding.routing_key).filter(|(of, _)| *of == revision) {
                let argument = |name| binding.arguments.get(name);
                ensure!(
                    argument(VERSION) == Some(&json!(FORMAT)),
                    Problem::new("a later hopgate applied this state", "upgrade hopgate")
                );
                parts.insert(index, argument(DATA).and_then(|data| data.as_str()).unwrap_or_default());
            }
        }
        let applied: Applied = serde_json::from_str(&parts.into_values().collect::<String>())
            .context("the applied state cannot be read")?;
        Ok(Snapshot { revision: revision.0, hash: revision.1.into(), applied, marks: marks(keys) })
    }

    /// Stores the snapshot's state as the next revision. The caller holds the lock.
    pub async fn save(&self, snapshot: &mut Snapshot) -> anyhow::Result<()> {
        let text = serde_json::to_string(&snapshot.applied)?;
        let hash = crate::hex_digest(&text)[..16].to_owned();
        if hash == snapshot.hash {
            return Ok(());
        }
        let frame_max = self.admin.link.connection().await?.configuration().frame_max() as usize;
        let (mut parts, mut rest) = (Vec::new(), text.as_str());
        while !rest.is_empty() {
            let (part, after) = rest.split_at(rest.floor_char_boundary(PART_BYTES.min(frame_max / 2)));
            parts.push(part);
            rest = after;
        }
        let revision = (snapshot.revision + 1, hash.as_str(), parts.len());
        let binds = parts.iter().enumerate().map(|(index, data)| Bind {
            key: format!("{}.{hash}.{index}.{}", revision.0, revision.2),
            arguments: Arguments::from_iter([(VERSION.into(), json!(FORMAT)), (DATA.into(), json!(data))]),
        });
        self.bind(&binds.collect::<Vec<_>>()).await?;
        self.unbind(|key| part(key).is_some_and(|(of, _)| of != revision)).await?;
        (snapshot.revision, snapshot.hash) = (snapshot.revision + 1, hash.clone());
        Ok(())
    }

    /// Marks are left and removed without the lock.
    pub async fn mark(&self, mark: &Mark) -> anyhow::Result<()> {
        self.bind(&[Bind { key: mark.0.clone(), ..Bind::default() }]).await
    }

    pub async fn unmark(&self, marks: &[Mark]) -> anyhow::Result<()> {
        self.unbind(|key| marks.iter().any(|mark| mark.0 == key)).await
    }

    async fn bind(&self, binds: &[Bind]) -> anyhow::Result<()> {
        let state = self.names.state();
        self.admin.bind(&state, &state, true, binds).await
    }

    async fn unbind(&self, chosen: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let mut bindings: Vec<BindingInfo> =
            self.bindings(Some("source,destination,destination_type,routing_key,properties_key")).await?;
        bindings.retain(|binding| chosen(&binding.routing_key));
        self.admin.unbind(bindings).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_write_changes_nothing() {
        let newest =
            |keys: &[&'static str]| newest(keys.iter().copied()).map(|found| found.map(|(number, ..)| number)).ok();
        assert_eq!(newest(&["1.a.0.2", "unexplained.b"]), Some(None));
        assert_eq!(newest(&["9.a.0.1", "10.b.1.2"]), Some(Some(9)));
        assert_eq!(newest(&["9.a.0.1", "10.b.1.2", "10.c.0.2"]), Some(Some(9)));
        assert_eq!(newest(&["9.a.0.1", "10.b.1.2", "10.b.0.2"]), Some(Some(10)));
        assert_eq!(newest(&["10.b.1.2"]), None);
    }
}
