//! Servers that a test starts for itself, because it will break them.

use tokio::process::{Child, Command};

use super::{Ran, World, eventually, project, setting, tool};

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub async fn await_port(port: u16) {
    eventually("the server listens", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
}

/// Killed when it is dropped.
pub struct Valkey {
    port: u16,
    child: Option<Child>,
}

impl Valkey {
    pub async fn start(world: &World) -> Self {
        let mut store = Self { port: free_port(), child: None };
        store.revive(world).await;
        store
    }

    pub fn url(&self) -> String {
        format!("redis://:sesame@127.0.0.1:{}", self.port)
    }

    pub async fn crash(&mut self) {
        self.child.take().unwrap().kill().await.unwrap();
    }

    pub async fn revive(&mut self, world: &World) {
        let arguments = [
            "--bind",
            "127.0.0.1",
            "--port",
            &self.port.to_string(),
            "--requirepass",
            "sesame",
            "--save",
            "",
            "--logfile",
            "valkey.log",
        ];
        self.child = Some(world.program(tool("clients", "valkey-server")).args(arguments).spawn().unwrap());
        await_port(self.port).await;
    }
}

/// A second stack, a few ports above the shared one.
pub struct OwnStack {
    pub port: u16,
    nodes: u16,
}

impl OwnStack {
    pub async fn start(offset: u16, nodes: u16) -> Self {
        let stack = Self { port: setting("HOPGATE_STACK_PORT").parse::<u16>().unwrap() + offset, nodes };
        stack.run(&["down"]).await;
        stack.run(&["up"]).await;
        stack
    }

    pub fn ports(&self) -> Vec<u16> {
        (0..self.nodes).map(|node| self.port + 10 * node).collect()
    }

    fn command(&self) -> Command {
        let mut command = Command::new(project("localstack/stack.py"));
        command.args(["--port", &self.port.to_string(), "--nodes", &self.nodes.to_string()]);
        command
    }

    /// Two seconds.
    pub async fn shorten_consumer_timeout(&self) {
        let call = "application:set_env(rabbit, consumer_timeout, 2000), application:set_env(rabbit, channel_tick_interval, 500).";
        self.run(&["ctl", "eval", call]).await;
    }

    pub async fn run(&self, arguments: &[&str]) {
        Ran::of(self.command().args(arguments)).await.ok();
    }
}

impl Drop for OwnStack {
    fn drop(&mut self) {
        let _ = self.command().arg("down").as_std_mut().status();
    }
}
