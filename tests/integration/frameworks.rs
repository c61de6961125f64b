//! Stock workers on both sides, from `import` through a share, `100%` and a rollback.

use std::{ffi::OsString, fs::File};

use tokio::process::{Child, Command};

use crate::support::*;

/// A program that takes `worker` or `send FIRST COUNT`, and writes each number that it handles to `LEDGER`.
struct App<'a> {
    world: &'a World,
    program: Vec<OsString>,
    /// The values of `BROKER` for RabbitMQ and for SQS.
    brokers: [String; 2],
    sent: usize,
}

const OLD: usize = 0;
const NEW: usize = 1;
/// Enough for each way of sending, twice.
const BATCH: usize = 14;

impl<'a> App<'a> {
    fn new(world: &'a World, program: Vec<OsString>) -> Self {
        let sqs = setting("AWS_ENDPOINT_URL").replace("http://", "sqs://");
        Self { world, program, brokers: [world.url(world.port), sqs], sent: 0 }
    }

    fn python(world: &'a World, file: &str) -> Self {
        Self::new(world, vec![tool("workers", "python").into(), project("tests/clients").join(file).into()])
    }

    fn command(&self, side: usize) -> Command {
        let (mut command, prefix) = (self.world.program(&self.program[0]), format!("{}-", self.world.id));
        command.args(&self.program[1..]).env("AWS_ENDPOINT_URL", setting("AWS_ENDPOINT_URL"));
        command.envs([("BROKER", &self.brokers[side]), ("PREFIX", &prefix), ("LEDGER", &format!("ledger{side}"))]);
        command
    }

    fn worker(&self, side: usize) -> Child {
        let log = File::options().append(true).create(true).open(self.world.path("workers.log")).unwrap();
        self.command(side).arg("worker").stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
    }

    async fn send(&mut self, side: usize) {
        Ran::of(self.command(side).args(["send", &self.sent.to_string(), &BATCH.to_string()])).await.ok();
        self.sent += BATCH;
    }

    fn handled(&self, side: usize) -> Vec<usize> {
        let ledger = std::fs::read_to_string(self.world.path(&format!("ledger{side}"))).unwrap_or_default();
        ledger.lines().map(|line| line.parse().unwrap()).collect()
    }

    async fn await_each_once(&self) {
        let all = || [self.handled(OLD), self.handled(NEW)].concat();
        eventually("every task has run", async || all().len() >= self.sent).await;
        sleep(seconds(1.5)).await;
        let mut all = all();
        all.sort();
        assert_eq!(all, Vec::from_iter(0..self.sent));
    }

    /// `also_at_100` runs with every task going to the new worker, and the old one still attached.
    async fn walk(&mut self, queue: &str, format: &str, also_at_100: impl AsyncFnOnce(&mut Self, Child) -> Child) {
        let (world, old) = (self.world, self.worker(OLD));
        self.send(OLD).await;
        self.await_each_once().await;
        // The broker lists a new connection some seconds late.
        eventually("import knows it", async || {
            world.hopgate("import").await.stdout.contains(&format!("format: {format}"))
        })
        .await;
        let import = world.hopgate("import").await.expect(0, "workers of");
        assert_eq!(import.stdout.matches("stage:").count(), 1, "{}", import.stdout);
        world.write("hopgate.yaml", import.stdout.replace(&format!("    format: {format}\n"), ""));
        world.hopgate(&format!("cutover {queue} 50%")).await.expect(2, &format!("set format: {format}"));
        world.write("hopgate.yaml", &import.stdout);
        world.hopgate("verify").await.ok();
        let (_gateway, new) = (world.gateway().await, self.worker(NEW));

        world.cutover(&format!("{queue} 50%")).await;
        while self.handled(NEW).is_empty() {
            assert!(self.sent < 20 * BATCH, "the share takes nothing");
            self.send(OLD).await;
            self.await_each_once().await;
        }
        world.cutover(&format!("{queue} 100%")).await;
        sleep(seconds(3.0)).await;
        let before = self.handled(NEW).len();
        self.send(OLD).await;
        self.await_each_once().await;
        assert_eq!(self.handled(NEW).len(), before + BATCH);
        assert!(!world.hopgate("status").await.ok().stdout.contains("wait for a reply"));
        let old = also_at_100(self, old).await;

        tokio::join!(stop(old), stop(new));
        self.send(OLD).await;
        self.send(NEW).await;
        // Until the delayed ones are due.
        eventually("all have come back", async || world.hopgate(&format!("rollback {queue} --yes")).await.code == 0)
            .await;
        // Only now, so that its retries cannot use what the rollback had declared.
        let _old = self.worker(OLD);
        self.await_each_once().await;
        assert_eq!(world.hopgate("parked list --json").await.ok().json()["total"], 0);
    }
}

impl Drop for App<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.world.read("workers.log");
            eprintln!(
                "Handled: {:?}, {:?}\n{}",
                self.handled(OLD),
                self.handled(NEW),
                &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
    }
}

async fn stop(mut worker: Child) {
    Command::new("kill").arg(worker.id().unwrap().to_string()).status().await.unwrap();
    tokio::time::timeout(PATIENCE, worker.wait()).await.unwrap().unwrap();
    // Its last poll may still be open in SQS.
    sleep(seconds(2.0)).await;
}

#[tokio::test]
#[ignore = "installs Celery"]
async fn celery() {
    let world = World::new().await;
    App::python(&world, "celery_app.py").walk("celery", "celery", async |_, old| old).await;
    assert_eq!(world.status().await["next"], "hopgate cutover celery 5%");
    world.hopgate("cutover celery mirror --yes").await.expect(0, "its mirror cannot see any");
}

#[tokio::test]
#[ignore = "installs Dramatiq"]
async fn dramatiq() {
    let world = World::new().await;
    let delays_need_an_old_worker = async |app: &mut App, old| {
        stop(old).await;
        app.send(OLD).await;
        eventually("status says so", async || {
            app.world.hopgate("status").await.stdout.contains("only an old worker empties")
        })
        .await;
        let old = app.worker(OLD);
        app.await_each_once().await;
        old
    };
    App::python(&world, "dramatiq_app.py").walk("default", "dramatiq", delays_need_an_old_worker).await;
}

#[tokio::test]
#[ignore = "needs PHP and Symfony Messenger"]
async fn symfony() {
    let walk = async |serializer: &str| {
        let mut world = World::new().await;
        world.env.push(("SERIALIZER", serializer.into()));
        let mut app = App::new(&world, vec!["php".into(), project("tests/clients/symfony_app.php").into()]);
        app.brokers[OLD] += "/messages";
        app.brokers[NEW] +=
            &format!("/{}-messages?sslmode=disable&region=eu-west-1&wait_time=1&auto_setup=false", world.id);
        app.walk("messages", "symfony", async |_, old| old).await;
    };
    tokio::join!(walk("php"), walk("json"));
}

#[tokio::test]
#[ignore = "needs Java and Maven"]
async fn spring() {
    let (world, jars) = (World::new().await, tool("java", "*"));
    let source = project("tests/clients/java/SpringApp.java");
    Ran::of(world.program("javac").args(["-encoding", "UTF-8", "-d", ".", "-cp"]).arg(&jars).arg(source)).await.ok();
    let classes = format!(".:{}", jars.display());
    let program = ["java", "-XX:TieredStopAtLevel=1", "-cp", &classes, "shop.SpringApp"].map(OsString::from);
    // At `sqs`, each new producer binds the old queue again. That may repeat messages for a moment, and loses none.
    let producers_bind_again = async |app: &mut App, old| {
        stop(old).await;
        app.world.cutover("orders sqs").await;
        app.send(OLD).await;
        let distinct = |app: &App| std::collections::BTreeSet::from_iter(app.handled(NEW));
        eventually("all arrive", async || distinct(app).range(app.sent - BATCH..).count() == BATCH).await;
        eventually("the binding is gone", async || app.world.bindings_of("orders").await.is_empty()).await;
        app.world.cutover("orders 100%").await;
        app.world.write("ledger1", distinct(app).iter().map(|number| format!("{number}\n")).collect::<String>());
        app.worker(OLD)
    };
    App::new(&world, program.into()).walk("orders", "spring", producers_bind_again).await;
}
