//! An AMQP 0-9-1 message as the broker holds it. Names and text are bytes, because RabbitMQ does
//! not require them to be UTF-8.

mod model;
mod wire;

pub use model::{Field, Message, Property, Table, Value, Width};
pub use wire::{Delivery, MAX_NESTING, Malformed, Raw};
