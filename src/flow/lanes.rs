//! Lets one item per key proceed at a time, in arrival order. It keeps an ordering key in order,
//! and makes a duplicate wait for the result of its twin.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    hash::Hash,
};

pub struct Lanes<K, T>(HashMap<K, VecDeque<T>>);

impl<K, T> Default for Lanes<K, T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq, T> Lanes<K, T> {
    /// Gives the item back if its lane was free, and otherwise keeps it until its turn.
    pub fn enter(&mut self, key: K, item: T) -> Option<T> {
        match self.0.entry(key) {
            Entry::Occupied(mut lane) => {
                lane.get_mut().push_back(item);
                None
            }
            Entry::Vacant(lane) => {
                lane.insert(VecDeque::new());
                Some(item)
            }
        }
    }

    /// Ends the current turn in a lane, and gives the item whose turn it is now.
    pub fn leave(&mut self, key: K) -> Option<T> {
        let Entry::Occupied(mut lane) = self.0.entry(key) else {
            return None;
        };
        let next = lane.get_mut().pop_front();
        if next.is_none() {
            lane.remove();
        }
        next
    }
}
