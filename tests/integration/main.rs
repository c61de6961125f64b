//! Tests of the `hopgate` binary against a real RabbitMQ and a real LocalStack. `make test` starts
//! both; a test fails if they are missing. The ignored tests are the long ones of `make soak`.

mod account;
mod board;
mod brokers;
mod cli;
mod cluster;
mod consumers;
mod cutover;
mod delivery;
mod deploy;
mod examples;
mod export;
mod faults;
mod formats;
mod frameworks;
mod hazards;
mod import;
mod isolation;
mod managed;
mod manual;
mod messages;
mod mirror;
mod plan;
mod promote;
mod resilience;
mod rollback;
mod routing;
mod shares;
mod support;
mod upgrade;
mod upkeep;
mod verify;
mod waves;
