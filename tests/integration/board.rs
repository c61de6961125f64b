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

    async fn photograph(&self, name: &str) {
        let Ok(folder) = std::env::var("HOPGATE_SCREENSHOTS") else { return };
        // Time for the plots to fill.
        sleep(seconds(25.0)).await;
        for scheme in ["light", "dark"] {
            let media = json!({"cmd": "Emulation.setEmulatedMedia", "params": {"features": [{"name": "prefers-color-scheme", "value": scheme}]}});
            self.call(Method::POST, "/goog/cdp/execute", media).await;
            let picture = self.call(Method::GET, "/screenshot", Json::Null).await;
            std::fs::write(
                format!("{folder}/{name}-{scheme}.png"),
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
    assert_eq!(browser.texts("code").await[1], format!("hopgate cutover '{markup}' 5%"));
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
    let world = World::new().await;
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
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth").await, true);
    browser.photograph("many").await;
    browser.evaluate("(search.value = 'team-07', search.dispatchEvent(new Event('input')))").await;
    assert_eq!(browser.texts(".stage").await.as_array().unwrap().len(), 10);
    browser.close().await;
}
