//! A message that goes back into a RabbitMQ queue through an exchange of hopgate's. What the broker
//! would lose or refuse travels in headers, and is put back if hopgate takes the message again.

use crate::message::{Field, Message, Property, Value};

const EXCHANGE: &str = "hopgate_exchange";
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

/// Undoes `wrap`, and says whether the message came that way.
pub fn unwrap(message: &mut Message) -> bool {
    if !message.exchange.starts_with(b"hopgate.return.") {
        return false;
    }
    let mut take = |name: &str| {
        let at = message.headers.iter().rposition(|(key, _)| key == name.as_bytes())?;
        if let (_, Value::Text(text)) = message.headers.remove(at) { Some(text) } else { None }
    };
    let (exchange, user) = (take(EXCHANGE), take(USER_ID));
    message.exchange = exchange.unwrap_or_default();
    message.properties[Property::UserId as usize] = user.map(Field::Text);
    true
}
