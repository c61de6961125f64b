//! One test's own virtual host, AWS prefix, proxy and folder.

use std::{
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, Message, QueueAttributeName};
use hopgate::{
    envelope::{Data, Envelope},
    export::{Role, iam},
    mapping::Mapping,
};
use reqwest::Method;
use tokio::process::Command;

use super::{Json, PATIENCE, Proxy, binary, json, setting};

pub struct World {
    /// The virtual host. With a dash, it is the AWS prefix.
    pub id: String,
    /// The first port of the stack whose broker it uses.
    pub port: u16,
    pub proxy: Proxy,
    pub sqs: aws_sdk_sqs::Client,
    pub sns: aws_sdk_sns::Client,
    pub aws: aws_config::SdkConfig,
    pub folder: tempfile::TempDir,
    /// Variables for hopgate, after the usual ones.
    pub env: Vec<(&'static str, String)>,
    pub(super) connection: tokio::sync::Mutex<Option<(lapin::Connection, lapin::Channel)>>,
}

/// A command that has ended.
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub async fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(PATIENCE * 4, output)
            .await
            .expect("the command hangs")
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Checks the exit code, and that one of the two streams has these words.
    #[track_caller]
    pub fn expect(self, code: i32, words: &str) -> Self {
        let Self { stdout, stderr, .. } = &self;
        assert!(
            self.code == code && (stdout.contains(words) || stderr.contains(words)),
            "expected {code} and {words:?}, got {}:\n{stdout}\n{stderr}",
            self.code
        );
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.expect(0, "")
    }

    #[track_caller]
    pub fn json(&self) -> Json {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON:\n{}\n{}", self.stdout, self.stderr))
    }
}

fn envelope(message: &Message) -> Envelope {
    let attributes = message.message_attributes.iter().flatten().map(|(name, value)| {
        let text = value.string_value.clone().unwrap_or_default();
        let data = match value.data_type.as_str() {
            "Binary" => Data::Binary(value.binary_value.clone().unwrap().into_inner()),
            "Number" => Data::Number(text),
            "String.Array" => Data::Array(text),
            _ => Data::String(text),
        };
        (name.clone().into(), data)
    });
    let mut attributes: Vec<_> = attributes.collect();
    attributes.sort_by(|a: &(std::borrow::Cow<str>, _), b| a.0.cmp(&b.0));
    Envelope { body: message.body.clone().unwrap().into(), attributes }
}

impl World {
    pub async fn new() -> Self {
        Self::on(setting("HOPGATE_STACK_PORT").parse().unwrap()).await
    }

    pub async fn on(port: u16) -> Self {
        Self::called(format!("t{:06x}", fastrand::u32(..1 << 24)), port).await
    }

    pub async fn called(id: String, port: u16) -> Self {
        let credentials = aws_sdk_sqs::config::Credentials::new("test", "test", None, None, "tests");
        let aws = aws_config::defaults(aws_config::BehaviorVersion::latest()).endpoint_url(setting("AWS_ENDPOINT_URL"));
        let aws = aws.region("eu-west-1").credentials_provider(credentials).load().await;
        let world = Self {
            id,
            port,
            proxy: Proxy::start().await,
            sqs: aws_sdk_sqs::Client::new(&aws),
            sns: aws_sdk_sns::Client::new(&aws),
            aws,
            folder: tempfile::tempdir().unwrap(),
            env: Vec::new(),
            connection: Default::default(),
        };
        world.api(Method::PUT, "vhosts/VHOST", json!({})).await;
        world
            .api(Method::PUT, "permissions/VHOST/guest", json!({"configure": ".*", "write": ".*", "read": ".*"}))
            .await;
        world
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes `hopgate.yaml`. The text follows the keys of `aws:`, so it can add to them.
    pub fn mapping(&self, text: &str) {
        let head = "rabbitmq:\n  url: ${RABBITMQ_URL}\n  management_url: ${RABBITMQ_MANAGEMENT_URL}\naws:\n  prefix: ";
        self.write("hopgate.yaml", format!("{head}{}-\n{text}\n", self.id));
    }

    #[track_caller]
    pub fn edit(&self, from: &str, to: &str) {
        let text = self.read("hopgate.yaml");
        assert!(text.contains(from), "{text}");
        self.write("hopgate.yaml", text.replacen(from, to, 1));
    }

    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).kill_on_drop(true).envs([
            ("RABBITMQ_URL", self.url(self.port)),
            ("RABBITMQ_MANAGEMENT_URL", format!("http://127.0.0.1:{}", self.port + 1)),
            ("AWS_ENDPOINT_URL", self.proxy.url.clone()),
            ("AWS_ACCESS_KEY_ID", "test".into()),
            ("AWS_SECRET_ACCESS_KEY", "test".into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ]);
        command.envs(self.env.clone());
        command
    }

    /// The words of `line` are split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(binary());
        command.args(line.split_whitespace());
        let has_own_key = self.env.iter().any(|(name, _)| *name == "AWS_ACCESS_KEY_ID");
        if !has_own_key && !line.contains("-c ") && self.grant().is_some() {
            let roles = if !line.starts_with("run") {
                "apply"
            } else if line.contains("--apply") {
                "run-apply"
            } else {
                "run"
            };
            command.env("AWS_ACCESS_KEY_ID", roles);
        }
        command
    }

    /// Tells the proxy the policies for the mapping as it is now, if it is valid.
    fn grant(&self) -> Option<()> {
        let own = |name: &str| self.env.iter().rfind(|(key, _)| *key == name).map(|(_, value)| value.clone());
        let usual = |name: &str| {
            [("RABBITMQ_URL", "amqp://localhost"), ("RABBITMQ_MANAGEMENT_URL", "")]
                .into_iter()
                .find(|(key, _)| *key == name)
        };
        let text = std::fs::read_to_string(self.path("hopgate.yaml")).ok().filter(|text| text.len() < 200_000)?;
        let mapping =
            Mapping::parse("", &text, &|name| own(name).or(usual(name).map(|(_, value)| value.into()))).ok()?;
        for (name, role) in [("run", Role::Run), ("apply", Role::Apply)] {
            let (policy, mut proxy) = (iam(&mapping, &Default::default(), role).unwrap(), self.proxy.state());
            let granted = proxy.granted.entry(name.into()).or_default();
            let new =
                Vec::from_iter(policy["Statement"].as_array()?.iter().filter(|one| !granted.contains(one)).cloned());
            granted.extend(new);
        }
        Some(())
    }

    pub async fn hopgate(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line)).await
    }

    pub async fn apply(&self, mapping: &str) {
        self.mapping(mapping);
        self.hopgate("apply --yes").await.ok();
    }

    pub async fn cutover(&self, queues_and_stage: &str) {
        self.hopgate(&format!("cutover --yes {queues_and_stage}")).await.ok();
    }

    /// The first queue in `status`.
    pub async fn status(&self) -> Json {
        self.hopgate("status --json").await.ok().json()["queues"][0].take()
    }

    pub fn topic_arn(&self, name: &str) -> String {
        format!("arn:aws:sns:eu-west-1:000000000000:{}-{name}", self.id)
    }

    pub fn queue_url(&self, name: &str) -> String {
        format!("{}/queue/eu-west-1/000000000000/{}-{name}", setting("AWS_ENDPOINT_URL"), self.id)
    }

    pub async fn sqs_attribute(&self, queue: &str, name: &str) -> String {
        let reply = self
            .sqs
            .get_queue_attributes()
            .queue_url(self.queue_url(queue))
            .attribute_names(QueueAttributeName::All)
            .send()
            .await
            .unwrap();
        reply.attributes.unwrap().remove(&name.into()).unwrap_or_default()
    }

    pub async fn sqs_depth(&self, queue: &str) -> usize {
        self.sqs_attribute(queue, "ApproximateNumberOfMessages").await.parse().unwrap()
    }

    /// The ARNs of a topic's subscriptions.
    pub async fn subscriptions(&self, topic: &str) -> Vec<String> {
        let reply = self.sns.list_subscriptions_by_topic().topic_arn(self.topic_arn(topic)).send().await.unwrap();
        reply.subscriptions().iter().map(|found| found.subscription_arn.clone().unwrap()).collect()
    }

    /// Receives and deletes messages until it has `count` and the queue is empty, and checks the count.
    pub async fn receive(&self, queue: &str, count: usize) -> Vec<Envelope> {
        let (url, deadline, mut all) = (self.queue_url(queue), Instant::now() + PATIENCE, Vec::new());
        loop {
            let request =
                self.sqs.receive_message().queue_url(&url).max_number_of_messages(10).message_attribute_names("All");
            let messages = request.wait_time_seconds(1).send().await.unwrap().messages.unwrap_or_default();
            if messages.is_empty() && (all.len() >= count || Instant::now() > deadline) {
                assert_eq!(all.len(), count, "messages in {queue}");
                return all;
            }
            all.extend(messages.iter().map(envelope));
            let receipts = messages.iter().enumerate().flat_map(|(at, message)| {
                DeleteMessageBatchRequestEntry::builder()
                    .id(at.to_string())
                    .set_receipt_handle(message.receipt_handle.clone())
                    .build()
            });
            if !messages.is_empty() {
                self.sqs
                    .delete_message_batch()
                    .queue_url(&url)
                    .set_entries(Some(receipts.collect()))
                    .send()
                    .await
                    .unwrap();
            }
        }
    }

    /// The same, as bodies in sorted order.
    pub async fn bodies(&self, queue: &str, count: usize) -> Vec<String> {
        let mut bodies: Vec<_> = self
            .receive(queue, count)
            .await
            .iter()
            .map(|message| String::from_utf8_lossy(&message.body).into_owned())
            .collect();
        bodies.sort();
        bodies
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // On a thread of its own, since this runs inside the test's runtime.
        let url = format!("http://127.0.0.1:{}/api/vhosts/{}", self.port + 1, self.id);
        let delete = async {
            super::http().delete(url).basic_auth("guest", Some("guest")).timeout(Duration::from_secs(30)).send().await
        };
        let _ = std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(delete)
        })
        .join();
        if !std::thread::panicking() {
            assert_eq!(self.proxy.state().violations, [""; 0], "AWS would refuse or drop these requests");
        }
    }
}
