//! A message that goes back into a RabbitMQ queue through an exchange of hopgate's. What the broker
//! would lose or refuse travels in headers, and is put back if hopgate takes the message again.

use crate::message::{Field, Message, Property, Value};

const EXCHANGE: &str = "hopgate_exchange";
const ROUTING_KEY: &str = "hopgate_routing_key";
const USER_ID: &str = "hopgate_user_id";

/// The broker closes the channel on a `user_id` that is not the publisher's.
pub fn shelter_user_id(mut message: Message) -> Message {
    if let Some(Field::Text(user)) = message.properties[Property::UserId as usize].take() {
        message.add_header(USER_ID.into(), Value::Text(user));
    }
    message
}

pub fn wrap(message: Message) -> Message {
    let mut message = shelter_user_id(message);
    message.add_header(EXCHANGE.into(), Value::Text(message.exchange.clone()));
    message
}

/// For the default exchange, which leads to the queue that the key names.
pub fn wrap_by_name(message: Message, queue: &str) -> Message {
    let mut message = wrap(message);
    let key = std::mem::replace(&mut message.routing_key, queue.to_owned().into());
    message.add_header(ROUTING_KEY.into(), Value::Text(key));
    message
}

/// Undoes either, and says whether the message came that way.
pub fn unwrap(message: &mut Message) -> bool {
    let is_by_name = message.exchange.is_empty() && message.header(ROUTING_KEY).is_some();
    if !is_by_name && !message.exchange.starts_with(b"hopgate.return.") {
        return false;
    }
    let mut take = |name: &str| {
        let at = message.headers.iter().rposition(|(key, _)| key == name.as_bytes())?;
        if let (_, Value::Text(text)) = message.headers.remove(at) { Some(text) } else { None }
    };
    let (exchange, user, key) = (take(EXCHANGE), take(USER_ID), take(ROUTING_KEY));
    key.into_iter().for_each(|key| message.routing_key = key);
    message.exchange = exchange.unwrap_or_default();
    message.properties[Property::UserId as usize] = user.map(Field::Text);
    true
}
