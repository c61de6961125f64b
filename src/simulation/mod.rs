//! A seeded, deterministic simulation. The real route machines, planner and executor run as several
//! replicas and commands, against small models of the broker and of AWS, while faults strike at any
//! step. Each history ends with a check of the promises.
//!
//! `HOPGATE_HISTORIES` sets how many run, and `HOPGATE_SEED` the first seed. A failure names its seed,
//! and with `HOPGATE_HISTORIES=1` the history is printed too.

mod aws;
mod broker;
mod clock;
mod command;
mod history;
mod promises;
mod replica;
mod route;
mod world;
