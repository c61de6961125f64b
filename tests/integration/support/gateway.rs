//! A running `hopgate run`.

use std::{fs::File, path::PathBuf};

use tokio::process::{Child, Command};

use super::{World, eventually, http};

pub struct Gateway {
    child: Child,
    log: PathBuf,
    pub url: String,
}

impl World {
    /// Starts a gateway, and waits only until it listens.
    pub async fn start(&self, flags: &str) -> Gateway {
        let log = self.path(&format!("gateway-{:08x}.log", fastrand::u32(..)));
        let child = self
            .command(&format!("run --listen 127.0.0.1:0 {flags}"))
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut gateway = Gateway { child, log, url: String::new() };
        gateway.await_log("the board is at").await;
        gateway.url = gateway.log().split("the board is at ").nth(1).unwrap().split_inclusive('/').take(3).collect();
        gateway
    }

    /// Starts a gateway that applies the mapping, and waits until it is ready.
    pub async fn gateway(&self) -> Gateway {
        let gateway = self.start("--apply").await;
        gateway.await_ready(true).await;
        gateway
    }

    pub async fn run(&self, mapping: &str) -> Gateway {
        self.mapping(mapping);
        self.gateway().await
    }
}

impl Gateway {
    pub fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    pub async fn await_log(&self, words: &str) {
        eventually(&format!("the log says {words:?}"), async || self.log().contains(words)).await;
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        let reply = http().get(format!("{}{path}", self.url)).send().await.unwrap();
        (reply.status().as_u16(), reply.text().await.unwrap())
    }

    pub async fn await_ready(&self, ready: bool) {
        eventually(&format!("readiness is {ready}"), async || (self.get("readyz").await.0 == 200) == ready).await;
    }

    /// The sum of a metric over its labels.
    pub async fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.get("metrics").await.1, format!("hopgate_{name}{{"));
        text.lines()
            .filter(|line| line.starts_with(&start))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub async fn await_metric(&self, name: &str, value: usize) {
        eventually(&format!("{name} is {value}"), async || self.metric(name).await == value as f64).await;
    }

    /// SIGTERM, which must end in exit code 0.
    pub async fn stop(mut self) {
        Command::new("kill").arg(self.pid().to_string()).status().await.unwrap();
        assert_eq!(tokio::time::timeout(super::PATIENCE, self.child.wait()).await.unwrap().unwrap().code(), Some(0));
    }

    /// `kill -9`.
    pub async fn crash(mut self) {
        self.child.kill().await.unwrap();
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(&self.log).unwrap_or_default();
            eprintln!("The gateway's log ends:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(5000))..]);
        }
    }
}
