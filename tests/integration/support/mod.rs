//! What the tests share. The benchmark uses it too.

mod broker;
mod contract;
mod gateway;
mod load;
mod new_consumer;
mod permissions;
pub mod proxy;
mod relay;
mod servers;
mod world;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use gateway::Gateway;
pub use lapin::BasicProperties;
pub use load::{Load, OldConsumer, Pace, Tally};
pub use new_consumer::{Habit, NewConsumer};
pub use proxy::{Fault, Proxy};
pub use relay::Relay;
pub use serde_json::{Value as Json, json};
pub use servers::{OwnStack, Valkey, await_port, free_port};
pub use tokio::time::sleep;
pub use world::{Ran, World};

/// Generous, because it only ends a test that has failed.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run the tests with `make test`"))
}

/// The hopgate under test. `HOPGATE_BINARY` names another, such as an earlier release.
pub fn binary() -> String {
    std::env::var("HOPGATE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_hopgate").into())
}

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A program of a set that `localstack/install.py` installs.
pub fn tool(set: &str, name: &str) -> PathBuf {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let output = std::process::Command::new(project("localstack/install.py")).arg(set).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Path::new(String::from_utf8(output.stdout).unwrap().trim()).join(name)
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(seconds(0.1)).await;
    }
}

pub fn http() -> reqwest::Client {
    static CLIENT: std::sync::LazyLock<reqwest::Client> = std::sync::LazyLock::new(|| {
        // No idle connection may outlive the runtime of the test that opened it.
        reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(PATIENCE).build().unwrap()
    });
    CLIENT.clone()
}

pub fn with_id(id: &str) -> BasicProperties {
    BasicProperties::default().with_message_id(id.into())
}

/// A JSON object as an AMQP table.
pub fn table(json: &Json) -> lapin::types::FieldTable {
    use lapin::types::AMQPValue;
    fn value(json: &Json) -> AMQPValue {
        match json {
            Json::Null => AMQPValue::Void,
            Json::Bool(value) => AMQPValue::Boolean(*value),
            Json::Number(number) => number
                .as_i64()
                .map_or(AMQPValue::Double(number.as_f64().unwrap()), |whole| AMQPValue::LongInt(whole as i32)),
            Json::String(text) => AMQPValue::LongString(text.as_str().into()),
            Json::Array(items) => AMQPValue::FieldArray(items.iter().map(value).collect::<Vec<_>>().into()),
            Json::Object(_) => AMQPValue::FieldTable(table(json)),
        }
    }
    let entries = json.as_object().unwrap().iter().map(|(name, json)| (name.as_str().into(), value(json)));
    entries.collect::<std::collections::BTreeMap<_, _>>().into()
}

pub fn with_headers(headers: Json) -> BasicProperties {
    BasicProperties::default().with_headers(table(&headers))
}
