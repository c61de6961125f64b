// Draws the model that `hopgate status --json` prints. Names only ever become text nodes.
"use strict";

const SAMPLES = 40;
const TONES = { rabbitmq: "in RabbitMQ", mirror: "mirrored", share: "taken", sqs: "on SQS" };
const number = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const byId = (id) => document.getElementById(id);
const tone = (stage) => (stage.endsWith("%") ? "share" : stage);
const count = (amount, noun) => `${amount} ${noun}${amount === 1 ? "" : "s"}`;
const sqsDepth = (queue) => queue.sqs_depth && queue.sqs_depth.visible + queue.sqs_depth.held;

// By queue name, its recent states.
let samples = new Map();
let latest = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

function plot(className, values) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const top = Math.max(1, ...values);
  const step = 48 / Math.max(1, values.length - 1);
  line.setAttribute("points", values.map((value, at) => `${at * step},${15 - (14 * value) / top}`).join(" "));
  svg.setAttribute("class", className);
  svg.append(line);
  return svg;
}

function side(queue, className, rate, depth, detail) {
  if (depth(queue) === null) return element("td", "", element("small", "", detail || "–"));
  const past = samples.get(queue.name);
  const figures = element("div", "figures",
    plot("rate", past.map(rate)), element("span", "", `${number.format(rate(queue))}/s`),
    plot("depth", past.map((state) => depth(state) ?? 0)), element("span", "", number.format(depth(queue))));
  return element("td", className, figures, element("small", "", detail));
}

function troubles(queue) {
  return [
    queue.breaker && queue.breaker !== "closed" && `breaker ${queue.breaker}`,
    queue.parked && `${queue.parked} parked`,
    queue.stage === "mirror" && queue.dead_letters && `${queue.dead_letters} dead-lettered`,
    queue.drift_messages && `drift: ${count(queue.drift_messages, "message")}`,
    ...queue.warnings,
  ].filter(Boolean);
}

function row(queue) {
  const part = element("div", "");
  part.style.width = `${queue.share}%`;
  const measured = queue.share === null ? [] : [element("div", "split", part), element("small", "", `${Math.round(queue.share)}% to SQS`)];
  const others = queue.exchanges.length > 1 && element("small", "", `from ${queue.exchanges.join(", ")}`);
  const [before, command] = queue.next.split(/(hopgate .*)/s);
  return element("tr", "",
    element("td", "", queue.name, others, ...troubles(queue).map((text) => element("small", "warning", text))),
    element("td", tone(queue.stage), element("span", "stage", queue.stage), ...measured),
    side(queue, "rabbitmq", (state) => state.rabbitmq_rate, (state) => state.rabbitmq_depth,
      queue.rabbitmq_depth !== null && count(queue.old_consumers, "old consumer")),
    side(queue, "sqs", (state) => state.sqs_rate, sqsDepth,
      [queue.sqs_queue, queue.verdict && `consumer ${queue.verdict}`].filter(Boolean).join(" · ")),
    element("td", "", before && element("small", "", before), command && element("code", "", command)));
}

function flow(exchange) {
  const node = (className, name, detail) => element("div", `node ${className}`, name, element("small", "", detail));
  if (!exchange) return element("div", "flow", node("rabbitmq", "Work queues", "the default exchange"));
  const producers = exchange.producers === "native" ? "producers are native"
    : exchange.may_go_native ? "producers may go native" : "SNS topic";
  return element("div", "flow",
    node("rabbitmq", exchange.name, `${exchange.type} exchange`),
    element("div", "arrow", `↓ ${number.format(exchange.backlog)} in taps`),
    node("sqs", exchange.topic, producers));
}

function draw() {
  if (!latest) return;
  const wanted = byId("search").value.toLowerCase();
  const shown = latest.queues.filter((queue) =>
    [queue.name, queue.stage, ...queue.exchanges].some((text) => text.toLowerCase().includes(wanted))
    && (!byId("attention").checked || troubles(queue).length));
  const groups = [...latest.exchanges, null].map((exchange) =>
    [exchange, shown.filter((queue) => (exchange ? queue.exchanges.includes(exchange.name) : !queue.exchanges.length))]);
  const troubled = ([, queues]) => queues.some((queue) => troubles(queue).length);
  const header = () => element("tr", "", ...["Queue", "Stage", "RabbitMQ: rate, depth", "SQS: rate, depth", "Next"].map((text) => element("th", "", text)));
  byId("groups").replaceChildren(...groups
    .filter(([, queues]) => queues.length)
    .sort((a, b) => troubled(b) - troubled(a))
    .map(([exchange, queues]) => element("section", "", flow(exchange), element("table", "", header(), ...queues.map(row)))));

  const stages = Object.keys(TONES).map((name) => [name, latest.queues.filter((queue) => tone(queue.stage) === name).length]);
  byId("stages").replaceChildren(...stages.filter(([, amount]) => amount).map(([name, amount]) => {
    const part = element("div", name);
    part.style.flexGrow = amount;
    return part;
  }));
  byId("legend").replaceChildren(...stages.map(([name, amount]) => element("span", name, `${amount} ${TONES[name]}`)));
  byId("vhost").textContent = latest.vhost;
  byId("summary").textContent = [count(latest.queues.length, "queue"), count(latest.replicas.length, "gateway"), `${latest.parked} parked`].join(" · ");
}

async function refresh() {
  let problems;
  try {
    const status = await (await fetch("status")).json();
    if (status.error) throw new Error(status.error);
    samples = new Map(status.queues.map((queue) => [queue.name, [...(samples.get(queue.name) ?? []), queue].slice(-SAMPLES)]));
    latest = status;
    problems = [...status.problems, status.parked && `${count(status.parked, "message")} parked: hopgate parked list`];
    document.body.className = "";
    // Drawing again would drop a command that someone is copying.
    if (getSelection().isCollapsed) draw();
  } catch (error) {
    problems = [`Not up to date: ${error.message}`];
    document.body.className = "stale";
  }
  byId("problems").replaceChildren(...problems.filter(Boolean).map((text) => element("li", "", text)));
  setTimeout(refresh, 1000);
}

byId("search").addEventListener("input", draw);
byId("attention").addEventListener("input", draw);
refresh();
