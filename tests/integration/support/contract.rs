//! What AWS refuses or silently drops, and LocalStack lets through. It shares no code with hopgate.

use std::collections::{BTreeMap, HashMap, HashSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value as Json;

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub id: String,
    pub body: String,
    /// Name, type and value.
    pub attributes: Vec<(String, String, Vec<u8>)>,
    pub group: Option<String>,
    pub deduplication: Option<String>,
}

impl Entry {
    /// The labels in `hopgate_to`.
    pub fn destinations(&self) -> Vec<String> {
        let to = self.attributes.iter().find(|(name, ..)| name == "hopgate_to");
        to.map_or(Vec::new(), |(_, _, value)| serde_json::from_slice(value).unwrap())
    }
}

#[derive(Debug, Default)]
pub struct Request {
    pub action: String,
    pub is_sqs: bool,
    /// The name of the topic or queue.
    pub target: String,
    pub endpoint: String,
    pub has_tags: bool,
    pub settings: BTreeMap<String, String>,
    pub entries: Vec<Entry>,
}

fn last_part(text: &str) -> String {
    text.rsplit([':', '/']).next().unwrap().into()
}

fn attribute(name: &str, kind: Option<&str>, text: Option<&str>, binary: Option<&str>) -> (String, String, Vec<u8>) {
    let value = binary.map_or(text.unwrap_or_default().into(), |encoded| STANDARD.decode(encoded).unwrap());
    (name.into(), kind.unwrap_or_default().into(), value)
}

impl Request {
    pub fn sns(body: &[u8]) -> Self {
        let form: HashMap<_, _> = form_urlencoded::parse(body).collect();
        let get = |key: &str| form.get(key).map(|value| &**value);
        let entry = |number| {
            let field = |name: &str| get(&format!("PublishBatchRequestEntries.member.{number}.{name}"));
            let attributes = (1..).map_while(|at| {
                let part = |name: &str| field(&format!("MessageAttributes.entry.{at}.{name}"));
                Some(attribute(
                    part("Name")?,
                    part("Value.DataType"),
                    part("Value.StringValue"),
                    part("Value.BinaryValue"),
                ))
            });
            let [group, deduplication] =
                ["MessageGroupId", "MessageDeduplicationId"].map(|name| field(name).map(Into::into));
            Some(Entry {
                id: field("Id")?.into(),
                body: field("Message").unwrap_or_default().into(),
                attributes: attributes.collect(),
                group,
                deduplication,
            })
        };
        let setting = |at| {
            Some((
                get(&format!("Attributes.entry.{at}.key"))?.into(),
                get(&format!("Attributes.entry.{at}.value"))?.into(),
            ))
        };
        let single = get("AttributeName").zip(get("AttributeValue")).map(|(name, value)| (name.into(), value.into()));
        Self {
            action: get("Action").unwrap_or_default().into(),
            is_sqs: false,
            target: get("Name")
                .or_else(|| ["TopicArn", "SubscriptionArn", "ResourceArn"].into_iter().find_map(get)?.split(':').nth(5))
                .unwrap_or_default()
                .into(),
            has_tags: get("Tags.member.1.Key").is_some(),
            endpoint: last_part(get("Endpoint").unwrap_or_default()),
            settings: (1..).map_while(setting).chain(single).collect(),
            entries: (1..).map_while(entry).collect(),
        }
    }

    pub fn sqs(action: &str, body: &[u8]) -> Self {
        let json: Json = serde_json::from_slice(body).unwrap();
        let text = |json: &Json| json.as_str().map(String::from);
        let entry = |entry: &Json| Entry {
            id: text(&entry["Id"]).unwrap_or_default(),
            body: text(&entry["MessageBody"]).unwrap_or_default(),
            attributes: (entry["MessageAttributes"].as_object().into_iter().flatten())
                .map(|(name, value)| {
                    attribute(
                        name,
                        value["DataType"].as_str(),
                        value["StringValue"].as_str(),
                        value["BinaryValue"].as_str(),
                    )
                })
                .collect(),
            group: text(&entry["MessageGroupId"]),
            deduplication: text(&entry["MessageDeduplicationId"]),
        };
        Self {
            action: action.into(),
            is_sqs: true,
            target: text(&json["QueueName"])
                .unwrap_or_else(|| last_part(json["QueueUrl"].as_str().unwrap_or_default())),
            endpoint: String::new(),
            has_tags: json["tags"].is_object(),
            settings: serde_json::from_value(json["Attributes"].clone()).unwrap_or_default(),
            entries: json["Entries"].as_array().into_iter().flatten().map(entry).collect(),
        }
    }

    pub fn is_send(&self) -> bool {
        self.action == "PublishBatch" || self.action == "SendMessageBatch"
    }
}

fn require(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.into()) }
}

fn plain(text: &str, limit: usize) -> bool {
    (1..=limit).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-')
}

fn sqs_allows(text: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| matches!(c, '\t' | '\n' | '\r' | ' '..='\u{d7ff}' | '\u{e000}'..='\u{fffd}' | '\u{10000}'..))
}

/// The keys of a filter policy, counting each mention, and its combinations.
fn measure(policy: &Json) -> Result<(usize, usize), String> {
    let (mut keys, mut combinations) = (0, 1);
    for (key, tests) in policy.as_object().ok_or("a policy is an object")? {
        let tests = tests.as_array().filter(|tests| !tests.is_empty()).ok_or("a key needs a list that is not empty")?;
        if key == "$or" {
            require(tests.len() > 1, "$or needs two branches")?;
            let operators = ["prefix", "suffix", "numeric", "exists", "cidr", "anything-but", "equals-ignore-case"];
            let is_recognised = tests.iter().all(|branch| operators.iter().all(|name| branch.get(name).is_none()));
            require(is_recognised, "a key in $or has an operator's name")?;
            let branches = tests.iter().map(measure).collect::<Result<Vec<_>, _>>()?;
            keys += branches.iter().map(|branch| branch.0).sum::<usize>();
            combinations *= branches.iter().map(|branch| branch.1).sum::<usize>();
        } else {
            require(tests.iter().all(|test| test.get("wildcard").is_none()), "LocalStack cannot test wildcard")?;
            (keys, combinations) = (keys + 1, combinations * tests.len());
        }
    }
    Ok((keys, combinations))
}

/// Remembers what the requests so far have set up.
#[derive(Default)]
pub struct Contract {
    queue_policies: HashMap<String, String>,
    topic_sizes: HashMap<String, usize>,
}

impl Contract {
    pub fn check(&mut self, request: &Request) -> Result<(), String> {
        let (name, settings) = (&request.target, &request.settings);
        if request.action == "CreateQueue" || request.action == "CreateTopic" {
            let limit = if request.is_sqs { 80 } else { 256 };
            require(name.len() <= limit && plain(name.trim_end_matches(".fifo"), limit), "illegal name")?;
            require(
                name.ends_with(".fifo") == settings.keys().any(|key| key == "FifoQueue" || key == "FifoTopic"),
                "a FIFO name needs the FIFO attribute",
            )?;
        }
        if let Some(policy) = settings.get("Policy") {
            require(policy.len() <= 8192, "a queue policy holds 8,192 bytes")?;
            self.queue_policies.insert(name.clone(), policy.clone());
        }
        if let Some(size) = settings.get("MaximumMessageSize").filter(|_| !request.is_sqs) {
            self.topic_sizes.insert(name.clone(), size.parse().unwrap());
        }
        if let Some(filter) = settings.get("FilterPolicy") {
            let (keys, combinations) = measure(&serde_json::from_str(filter).map_err(|error| error.to_string())?)?;
            require(keys <= 5 && combinations <= 150, "a filter policy holds 5 keys and 150 combinations")?;
        }
        if request.action == "Subscribe" {
            require(
                name.ends_with(".fifo") || !request.endpoint.ends_with(".fifo"),
                "a standard topic cannot feed a FIFO queue",
            )?;
            let redrive: Json = serde_json::from_str(
                settings.get("RedrivePolicy").ok_or("a subscription without redrive loses messages")?,
            )
            .unwrap();
            for queue in [request.endpoint.clone(), last_part(redrive["deadLetterTargetArn"].as_str().unwrap())] {
                let policy = self.queue_policies.get(&queue).map_or("", String::as_str);
                require(
                    policy.contains("sns.amazonaws.com") && policy.contains(&format!(":{name}\"")),
                    "the queue's policy does not admit the topic",
                )?;
                require(
                    queue.ends_with(".fifo") == request.endpoint.ends_with(".fifo"),
                    "a dead-letter queue has its queue's type",
                )?;
            }
        }
        if request.is_send() { self.check_batch(request) } else { Ok(()) }
    }

    fn check_batch(&self, request: &Request) -> Result<(), String> {
        let (entries, mut bytes) = (&request.entries, 0);
        require((1..=10).contains(&entries.len()), "a batch has 1 to 10 entries")?;
        require(
            entries.iter().map(|entry| &entry.id).collect::<HashSet<_>>().len() == entries.len(),
            "entry ids repeat",
        )?;
        for entry in entries {
            require(plain(&entry.id, 80), "illegal entry id")?;
            require(sqs_allows(&entry.body), "the body is empty or has a character that SQS forbids")?;
            require((1..=10).contains(&entry.attributes.len()), "a filtered raw delivery needs 1 to 10 attributes")?;
            let legal_id = |id: &Option<String>| {
                id.as_ref().is_some_and(|id| {
                    (1..=128).contains(&id.len()) && id.bytes().all(|byte| (0x21..=0x7e).contains(&byte))
                })
            };
            let fifo = request.target.ends_with(".fifo");
            require(
                if fifo {
                    legal_id(&entry.group) && legal_id(&entry.deduplication)
                } else {
                    entry.deduplication.is_none()
                },
                "wrong FIFO ids",
            )?;
            bytes += entry.body.len();
            for (name, kind, value) in &entry.attributes {
                check_attribute(name, kind, value, request.is_sqs).map_err(|rule| format!("{name}: {rule}"))?;
                bytes += name.len() + kind.len() + value.len();
            }
        }
        let limit =
            if request.is_sqs { 1_048_576 } else { self.topic_sizes.get(&request.target).copied().unwrap_or(262_144) };
        require(bytes <= limit, "the batch is too large")
    }
}

fn check_attribute(name: &str, kind: &str, value: &[u8], is_sqs: bool) -> Result<(), String> {
    let lower = name.to_lowercase();
    require(name.len() <= 256 && name.split('.').all(|word| plain(word, 256)), "illegal name")?;
    require(!lower.starts_with("aws.") && !lower.starts_with("amazon."), "reserved name")?;
    require(!value.is_empty(), "empty value")?;
    let text = String::from_utf8_lossy(value);
    let legal = sqs_allows(&text) && text.chars().all(|c| c <= '\u{ffff}');
    match kind {
        "Binary" => Ok(()),
        "String" if is_sqs => require(sqs_allows(&text), "it has a character that SQS forbids"),
        "String" => {
            require(legal && !text.contains(['"', '\\', '\t', '\n', '\r']), "SNS filters would drop this message")
        }
        "String.Array" => require(legal && serde_json::from_str::<Vec<Json>>(&text).is_ok(), "not an array"),
        "Number" => {
            require(text.parse::<f64>().is_ok_and(|number| number.abs() <= 1e9), "outside the range of a Number")
        }
        _ => Err("unknown type".into()),
    }
}

#[test]
fn the_contract_catches_what_localstack_accepts() {
    let send = |body: &str, attributes: Vec<(String, &str)>| {
        let attributes = attributes.into_iter().map(|(name, value)| (name, "String".into(), value.into())).collect();
        let entries = vec![Entry { id: "0".into(), body: body.into(), attributes, ..Entry::default() }];
        Contract::default().check(&Request { action: "PublishBatch".into(), entries, ..Request::default() }).is_ok()
    };
    let one = |name: &str, value| vec![(name.to_owned(), value)];
    assert!(send("b", one("a", "v")));
    assert!(!send("", one("a", "v")) && !send("\0", one("a", "v")) && !send(&"b".repeat(262_144), one("a", "v")));
    assert!(
        !send("b", one("a", "\"")) && !send("b", one("a", "😀")) && !send("b", one("AWS.a", "v")) && !send("b", vec![])
    );
    assert!(!send("b", (0..11).map(|at| (format!("a{at}"), "v")).collect()));
    assert_eq!(measure(&serde_json::json!({"$or": [{"a": [1]}, {"a": [1, 2], "b": [1, 2]}]})), Ok((3, 5)));
}
