//! The board, in a real Chromium. With `HOPGATE_SCREENSHOTS` set to a folder, it leaves pictures there.

use base64::Engine;
use reqwest::Method;

use crate::support::*;

struct Browser {
    session: String,
    _driver: tokio::process::Child,
}

impl Browser {
    async fn open(world: &World, url: &str) -> Self {
        let port = free_port();
        let driver = world
            .program("chromedriver")
            .args([&format!("--port={port}"), "--silent"])
            .spawn()
            .expect("chromedriver is not on PATH");
        await_port(port).await;
        let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
        let mut flags: Vec<_> = quiet
            .split(' ')
            .chain(["--window-size=1360,760", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
            .collect();
        // Chromium refuses to start as root otherwise.
        flags.extend(
            (std::os::unix::fs::MetadataExt::uid(&world.folder.path().metadata().unwrap()) == 0)
                .then_some("--no-sandbox"),
        );
        let mut browser = Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let started = browser
            .call(Method::POST, "", json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}}))
            .await;
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser.call(Method::POST, "/url", json!({"url": url})).await;
        browser
    }

    /// An open alert makes any call fail.
    async fn call(&self, method: Method, path: &str, body: Json) -> Json {
        let request = http().request(method, format!("{}{path}", self.session));
        let mut reply: Json =
            if body.is_null() { request } else { request.json(&body) }.send().await.unwrap().json().await.unwrap();
        assert!(reply["value"]["error"].is_null(), "{reply}");
        reply["value"].take()
    }

    async fn evaluate(&self, expression: &str) -> Json {
        self.call(Method::POST, "/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    async fn texts(&self, selector: &str) -> Json {
        self.evaluate(&format!("[...document.querySelectorAll('{selector}')].map(node => node.textContent)")).await
    }

    async fn resize(&self, width: u32) {
        let size = json!({"width": width, "height": 760, "deviceScaleFactor": 1, "mobile": false});
        self.call(
            Method::POST,
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": size}),
        )
        .await;
    }

    async fn await_text(&self, selector: &str, words: &str, is_there: bool) {
        let has = async || {
            self.texts(selector).await.as_array().unwrap().iter().any(|text| text.as_str().unwrap().contains(words))
        };
        eventually(&format!("{selector} has {words:?}: {is_there}"), async || has().await == is_there).await;
    }

    async fn filter(&self, text: &str) {
        self.evaluate(&format!("(search.value = {}, search.dispatchEvent(new Event('input')))", json!(text))).await;
    }

    async fn photograph(&self, name: &str) {
        let Ok(folder) = std::env::var("HOPGATE_SCREENSHOTS") else { return };
        // Time for the plots to fill.
        sleep(seconds(12.0)).await;
        for (width, scheme) in [390, 1120, 1600].into_iter().flat_map(|width| [(width, "light"), (width, "dark")]) {
            self.resize(width).await;
            let media = json!({"cmd": "Emulation.setEmulatedMedia", "params": {"features": [{"name": "prefers-color-scheme", "value": scheme}]}});
            self.call(Method::POST, "/goog/cdp/execute", media).await;
            let picture = self.call(Method::GET, "/screenshot", Json::Null).await;
            std::fs::write(
                format!("{folder}/{name}-{width}-{scheme}.png"),
                base64::engine::general_purpose::STANDARD.decode(picture.as_str().unwrap()).unwrap(),
            )
            .unwrap();
        }
    }

    async fn close(self) {
        self.call(Method::DELETE, "", Json::Null).await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn it_follows_a_cutover_and_shows_names_as_text() {
    let (world, markup) = (World::new().await, "<img src=x onerror=alert(1)>");
    world.queue(markup).await;
    let gateway = world.run(&(world.simple("classic", "mirror").await + &format!("  '{markup}': {{}}"))).await;
    let browser = Browser::open(&world, &gateway.url).await;
    eventually("it shows the stages", async || browser.texts(".stage").await == json!(["mirror", "rabbitmq"])).await;
    let changed =
        eventually("it shows the new stage", async || browser.texts(".stage").await == json!(["25%", "rabbitmq"]));
    tokio::join!(world.cutover("q 25%"), changed);
    let names = "[...document.querySelectorAll('td:first-child')].map(cell => cell.firstChild.textContent)";
    assert_eq!(browser.evaluate(names).await, json!(["q", markup]));
    assert_eq!(browser.texts(".next code").await[1], format!("hopgate cutover '{markup}' 5%"));
    assert_eq!(browser.texts("img").await, json!([]));
    let outside = format!(
        "performance.getEntriesByType('resource').filter(entry => !entry.name.startsWith('{}')).length",
        gateway.url
    );
    assert_eq!(browser.evaluate(&outside).await, 0);
    gateway.stop().await;
    eventually("it says that it is stale", async || {
        browser.texts("#problems li").await.to_string().contains("Not up to date")
    })
    .await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn it_shows_a_few_queues_and_three_hundred() {
    // The README's picture is taken here.
    let world = World::called("shop".into(), setting("HOPGATE_STACK_PORT").parse().unwrap()).await;
    world.proxy.absorb(20);
    world.exchange("orders", "topic").await;
    let mut mapping = "exchanges:\n  orders: {type: topic}\nqueues:\n".to_owned();
    let mut consumers = Vec::new();
    for (queue, stage) in [("billing", "25%"), ("search.index", "mirror"), ("shipping", "sqs")] {
        if stage != "sqs" {
            world.queue(queue).await;
            world.bind(queue, "orders", "#").await;
            consumers.push(world.old_consumer(queue, seconds(0.0)).await);
        }
        mapping += &format!("  {queue}: {{stage: {stage}, bindings: [{{exchange: orders, key: '#'}}]}}\n");
    }
    let gateway = world.run(&mapping).await;
    let _load =
        world.load_with(Pace(120.0), &[world.port], |_| ("orders", "order.eu.paid".into(), BasicProperties::default()));
    let browser = Browser::open(&world, &gateway.url).await;
    eventually("it shows a measured share", async || {
        browser.texts(".share small").await.to_string().contains("% to SQS")
    })
    .await;
    browser.photograph("board").await;

    let exchanges: String = (0..30).map(|at| format!("  team-{at:02}: {{type: fanout}}\n")).collect();
    let queues: String = (0..297)
        .map(|at| format!("  team-{0:02}.worker-{at}: {{bindings: [{{exchange: team-{0:02}}}]}}\n", at % 30))
        .collect();
    world.apply(&(mapping.replace("queues:\n", &format!("{exchanges}queues:\n")) + &queues)).await;
    eventually("it shows them all", async || {
        browser.evaluate("document.querySelectorAll('.stage').length").await == 300
    })
    .await;
    for width in [390, 1120, 1600] {
        browser.resize(width).await;
        let is_readable =
            "document.documentElement.scrollWidth <= innerWidth && document.querySelector('.name').offsetWidth > 140";
        assert_eq!(browser.evaluate(is_readable).await, true, "at {width} px");
    }
    browser.photograph("many").await;
    browser
        .evaluate("(document.querySelectorAll('code')[200].focus(), window.before = [scrollY, document.activeElement])")
        .await;
    sleep(seconds(5.0)).await;
    assert_eq!(
        browser.evaluate("scrollY > 0 && before[0] === scrollY && before[1] === document.activeElement").await,
        true
    );
    for (text, rows) in [("search-index-mirror", 1), ("mirrored", 1), ("nothing", 0), ("team-07 ", 10)] {
        browser.filter(text).await;
        assert_eq!(browser.texts(".stage").await.as_array().unwrap().len(), rows, "{text}");
        browser.await_text("main", "No match", rows == 0).await;
    }
    browser.call(Method::POST, "/refresh", json!({})).await;
    eventually("the filter is kept", async || browser.texts(".stage").await.as_array().unwrap().len() == 10).await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_copied_command_works_whatever_the_name_and_the_row_follows() {
    let (world, names) = (World::new().await, ["-dash", "a\ttab", "two  spaces"]);
    for name in names {
        world.queue(name).await;
    }
    world.mapping(&format!("queues: {{{}}}", names.map(|name| format!("{}: {{}}", json!(name))).join(", ")));
    std::fs::rename(world.path("hopgate.yaml"), world.path("my shop.yaml")).unwrap();
    std::os::unix::fs::symlink("my shop.yaml", world.path("shop.yaml")).unwrap();
    let gateway = world.start("--apply -c shop.yaml").await;
    let browser = Browser::open(&world, &gateway.url).await;
    browser.await_text(".next code", "two  spaces", true).await;
    let printed = world.hopgate("status -c shop.yaml").await.ok().stdout;
    for at in 0..names.len() {
        browser
            .evaluate(&format!("document.querySelectorAll('tr:not(.head)')[{at}].querySelector('code').focus()"))
            .await;
        let keys = json!([{"type": "key", "id": "k", "actions": [{"type": "keyDown", "value": "\u{e007}"}, {"type": "keyUp", "value": "\u{e007}"}]}]);
        browser.call(Method::POST, "/actions", json!({"actions": keys})).await;
        let command = browser.evaluate("getSelection().toString()").await;
        assert!(
            command.as_str().unwrap().starts_with("hopgate -c shop.yaml cutover")
                && printed.contains(command.as_str().unwrap()),
            "{command}\n{printed}"
        );
        let script = format!("hopgate() {{ '{}' --yes \"$@\"; }}; {}", binary(), command.as_str().unwrap());
        Ran::of(world.program("bash").args(["-c", &script])).await.ok();
        eventually("the row follows", async || browser.texts(".stage").await[at] == "5%").await;
    }
    browser.await_text("#moves li", "rabbitmq → 5%", true).await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn what_is_wrong_is_shown_with_its_command_until_it_is_remedied() {
    let world = World::new().await;
    let mapping = world.simple("classic", "100%").await;
    for queue in ["copied", "unmapped", "gone"] {
        world.queue(queue).await;
        world.bind(queue, "x", "a.#").await;
    }
    world.queue_with("limited", json!({"x-queue-type": "quorum", "x-delivery-limit": 3})).await;
    let bindings = "bindings: [{exchange: x, key: 'a.#'}]";
    let gateway = world
        .run(&format!("{mapping}  copied: {{stage: mirror, {bindings}}}\n  gone: {{{bindings}}}\n  limited: {{}}"))
        .await;
    let browser = Browser::open(&world, &format!("{}#attention=true", gateway.url)).await;
    browser.await_text("main", "No queue needs attention", true).await;

    world.publish("x", "a", "x".repeat(2 << 20)).await;
    browser.await_text(".warning", "1 of its messages are parked (", true).await;
    browser.await_text(".warning", "copies for the mirrors", true).await;
    assert_eq!(serde_json::from_str::<Json>(&gateway.get("status").await.1).unwrap()["queues"][3]["parked"], 1);
    world.api(Method::DELETE, "queues/VHOST/hopgate.parked/contents", Json::Null).await;
    browser.await_text(".warning", "are parked", false).await;

    world.sqs.send_message().queue_url(world.queue_url("q-dlq")).message_body("dead").send().await.unwrap();
    browser.await_text(".warning code", "hopgate dlq list q", true).await;
    world.sqs.delete_queue().queue_url(world.queue_url("q")).send().await.unwrap();
    browser.await_text(".warning", "-q does not exist", true).await;
    world.hopgate("apply --yes").await.ok();
    browser.await_text(".warning", "-q does not exist", false).await;

    browser.evaluate("attention.click()").await;
    browser.await_text(".next code", "hopgate cutover --fix-policies limited 5%", true).await;
    world.proxy.inject(Fault::Down);
    browser.await_text(".next", "hopgate cutover", false).await;
    world.proxy.inject(Fault::None);
    world.cutover("q mirror").await;
    browser.await_text(".warning code", "hopgate rollback --include-dlq q", true).await;
    world.api(Method::DELETE, "queues/VHOST/gone", Json::Null).await;
    browser.await_text(".next", "the broker has no such queue", true).await;
    browser.await_text(".producers code", "hopgate import --update", true).await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn figures_that_have_stopped_say_so_and_why() {
    let mut world = World::new().await;
    let mapping = world.simple("classic", "100%").await;
    let [amqp, management] = [Relay::start(world.port, &[]).await, Relay::start(world.port + 1, &[]).await];
    world.env.push(("RABBITMQ_URL", world.url(amqp.port)));
    world.env.push(("RABBITMQ_MANAGEMENT_URL", format!("http://127.0.0.1:{}", management.port)));
    let gateway = world.run(&mapping).await;
    let link = Relay::start(gateway.url.trim_end_matches('/').rsplit(':').next().unwrap().parse().unwrap(), &[]).await;
    let browser = Browser::open(&world, &format!("http://127.0.0.1:{}/", link.port)).await;
    browser.await_text(".stage", "100%", true).await;
    for (relay, cause) in [(&link, "The gateway does not answer"), (&management, "RabbitMQ ")] {
        relay.stall(true);
        browser.await_text("#problems li", cause, true).await;
        browser.await_text("#problems li", "s old", true).await;
        relay.stall(false);
        browser.await_text("#problems li", "Not up to date", false).await;
    }
    for relay in [&amqp, &management] {
        relay.stall(true);
        relay.cut();
    }
    browser.await_text("#problems li", "forwards nothing for q", true).await;
    browser.close().await;
}
