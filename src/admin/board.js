// Draws the model that `hopgate status --json` prints. Names only ever become text nodes.
"use strict";

const SAMPLES = 40;
const PATIENCE_MS = 9000;
const STALE_SECONDS = 12;
const TONES = { rabbitmq: "in RabbitMQ", mirror: "mirrored", share: "shared or at 100%", sqs: "on SQS" };
const VERBS = "(?:-c|apply|cutover|dlq|doctor|export|finish|import|parked|plan|promote|rollback|run|status|verify)";
// A command stands between backticks, or ends a sentence after a colon.
const COMMAND = new RegExp(`\`(hopgate ${VERBS}(?:'[^']*'|[^\`'])*)\`|(?<=^|: )(hopgate ${VERBS}(?: .*)?)$`, "s");
const CONTROLS = { search: "value", attention: "checked", exact: "checked" };

const byId = (id) => document.getElementById(id);
const tone = (stage) => (stage.endsWith("%") ? "share" : stage);
const count = (amount, noun) => `${amount} ${noun}${amount === 1 ? "" : "s"}`;
const sqsDepth = (queue) => queue.sqs_depth && queue.sqs_depth.visible + queue.sqs_depth.held;
const formats = ["compact", "standard"].map((notation) => new Intl.NumberFormat("en", { notation, maximumFractionDigits: 1 }));
const figure = (value) => formats[Number(byId("exact").checked)].format(value);

// By queue name, its recent states.
let samples = new Map();
let latest = null;
// When the figures were read, and why there are no newer ones.
let readAt = Date.now();
let failure = [];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// Changes only what differs, so that a selection, the focus and the scroll position stay.
function patch(parent, wanted) {
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  [...parent.childNodes].filter((old) => keyOf(old) !== undefined && !keys.has(keyOf(old))).forEach((old) => old.remove());
  wanted.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old || keyOf(old) !== keyOf(node)) parent.insertBefore(node, old ?? null);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) update(old, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  old.getAttributeNames().filter((name) => !node.hasAttribute(name)).forEach((name) => old.removeAttribute(name));
  // The page's policy allows a style to be set only through its object.
  for (const { name, value } of node.attributes) name === "style" ? (old.style.cssText = value) : old.setAttribute(name, value);
  patch(old, [...node.childNodes]);
}

// The text, with each command in it ready to be copied.
function advice(text) {
  const found = COMMAND.exec(text);
  if (!found) return [text];
  const command = element("code", "", found[1] ?? found[2]);
  Object.assign(command, { tabIndex: 0, role: "button", title: "Copy" });
  return [text.slice(0, found.index), keyed(command.textContent, command), ...advice(text.slice(found.index + found[0].length))];
}

function copy(event) {
  if (event.target.tagName !== "CODE" || (event.key && event.key !== "Enter" && event.key !== " ")) return;
  event.preventDefault();
  getSelection().selectAllChildren(event.target);
  // The newer clipboard interface is missing on a page that is served over plain HTTP.
  byId("copied").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (byId("copied").textContent = ""), 1500);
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

function side(queue, className, rate, depth, details) {
  const past = samples.get(queue.name);
  const figures = depth(queue) !== null && element("div", "figures",
    plot("rate", past.map(rate)), element("span", "", `${figure(rate(queue))}/s`),
    plot("depth", past.map((state) => depth(state) ?? 0)), element("span", "", figure(depth(queue))));
  return element("td", className, figures, details.filter(Boolean).map((text) => element("small", "", text)));
}

function troubles(queue) {
  return [
    queue.breaker && queue.breaker !== "closed" && `its circuit breaker is ${queue.breaker.replace("_", "-")}`,
    queue.stage === "mirror" && queue.dead_letters && `its mirror has ${count(queue.dead_letters, "dead letter")}`,
    ...queue.warnings,
  ].filter(Boolean);
}

function row(queue) {
  const part = element("div", "");
  part.style.width = `${queue.share}%`;
  const measured = queue.share === null ? [] : [element("div", "split", part), element("small", "", `${Math.round(queue.share)}% to SQS`)];
  const about = [queue.team && `team ${queue.team}`, queue.exchanges.length > 1 && `from ${queue.exchanges.join(", ")}`].filter(Boolean);
  const warnings = troubles(queue).map((text) => element("small", "warning", advice(text)));
  return keyed(queue.name, element("tr", warnings.length ? "troubled" : "",
    element("td", "name", queue.name, about.length > 0 && element("small", "", about.join(" · "))),
    element("td", tone(queue.stage), element("span", "stage", queue.stage), measured,
      queue.promoting_to && element("small", "", `on its way to ${queue.promoting_to}`)),
    side(queue, "rabbitmq", (state) => state.rabbitmq_rate, (state) => state.rabbitmq_depth,
      [queue.rabbitmq_depth === null ? "no figures" : count(queue.old_consumers, "old consumer")]),
    side(queue, "sqs", (state) => state.sqs_rate, sqsDepth,
      [queue.sqs_queue, queue.verdict && `consumer ${queue.verdict}: ${queue.evidence}`]),
    element("td", "next", element("small", "", advice(queue.next)), warnings)));
}

function flow(exchange) {
  const node = (className, name, detail) => element("div", `node ${className}`, name, element("small", "", detail));
  if (!exchange) return element("div", "flow", node("rabbitmq", "Work queues", "the default exchange"));
  const producers = exchange.producers === "native" ? "Its producers are native."
    : exchange.may_go_native ? "Its producers may go native." : `Its producers must stay on RabbitMQ, for ${exchange.why_not}`;
  return element("div", "flow",
    node("rabbitmq", exchange.name, `${exchange.type} exchange`),
    element("small", "", `→ ${figure(exchange.backlog)} waiting →`),
    node("sqs", exchange.topic, "SNS topic"),
    element("small", "producers", advice(producers)));
}

function matches(queue) {
  const wanted = byId("search").value.trim().toLowerCase();
  const texts = [queue.name, queue.sqs_queue, queue.team, queue.stage, TONES[tone(queue.stage)], queue.verdict, ...queue.exchanges];
  return texts.some((text) => text?.toLowerCase().includes(wanted)) && (!byId("attention").checked || troubles(queue).length);
}

function progress(label, queues) {
  const stages = Object.keys(TONES).map((name) => [name, queues.filter((queue) => tone(queue.stage) === name).length]).filter(([, amount]) => amount);
  const parts = stages.map(([name, amount]) => {
    const part = element("div", name);
    part.style.flexGrow = amount;
    return part;
  });
  return element("div", "team", element("b", "", label), element("div", "bar", parts),
    element("small", "legend", stages.map(([name, amount]) => element("span", name, `${amount} ${TONES[name]}`))));
}

function move({ queues, from, to, at, by, why }) {
  const names = queues.length > 3 ? `${queues.slice(0, 3).join(", ")} and ${queues.length - 3} more` : queues.join(", ");
  return element("li", "", `${names}: ${from} → ${to}`, element("small", "", `${new Date(at * 1000).toLocaleString()} · ${by} · ${why}`));
}

function drawQueues() {
  if (!latest) return;
  const shown = latest.queues.filter(matches);
  const header = () => element("tr", "head", ["Queue", "Stage", "RabbitMQ: rate, depth", "SQS: rate, depth", "What to do"].map((text) => element("th", "", text)));
  const groups = [...latest.exchanges, null].flatMap((exchange) => {
    const queues = shown.filter((queue) => (exchange ? queue.exchanges.includes(exchange.name) : !queue.exchanges.length));
    return queues.length ? keyed(exchange?.name ?? "", element("section", "", flow(exchange), element("table", "", header(), queues.map(row)))) : [];
  });
  const nothing = byId("search").value.trim() ? "No match." : byId("attention").checked ? "No queue needs attention." : "No queues.";
  patch(byId("groups"), groups.length ? groups : [element("p", "", nothing)]);

  const teams = [...new Set(latest.queues.map((queue) => queue.team).filter(Boolean))].sort();
  patch(byId("progress"), [progress("All", latest.queues), ...teams.map((team) => progress(team, latest.queues.filter((queue) => queue.team === team)))]);
  patch(byId("moves"), latest.history.map(move));
  byId("vhost").textContent = latest.vhost;
}

// It runs by the clock, so that it speaks even when no answer comes.
function drawBanners() {
  const age = Math.round((Date.now() - readAt) / 1000);
  const isStale = failure.length > 0 || age > STALE_SECONDS;
  const troubled = (latest?.queues ?? []).filter((queue) => troubles(queue).length).map((queue) => queue.name);
  const more = troubled.length > 5 ? ` and ${troubled.length - 5} more` : "";
  const banners = isStale ? [`Not up to date: ${latest ? `these figures are ${age} s old` : "there are no figures"}.`, ...failure]
    : [troubled.length > 0 && `Needs attention: ${troubled.slice(0, 5).join(", ")}${more}`, ...(latest?.problems ?? [])];
  patch(byId("problems"), banners.filter(Boolean).map((text) => element("li", "", advice(text))));
  document.body.className = isStale ? "stale" : "";
  if (!latest) return;
  const parts = [count(latest.queues.length, "queue"), count(latest.replicas.length, "gateway"), `${latest.parked} parked`, `read ${age} s ago`];
  byId("summary").textContent = parts.join(" · ");
}

async function refresh() {
  const status = await fetch("status", { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((reply) => reply.json())
    .catch(() => ({ error: "The gateway does not answer. It may have stopped, or the network to it may be down." }));
  setTimeout(refresh, 1000);
  failure = [status.error, status.stopped?.length > 0 && `This gateway forwards nothing for ${status.stopped.join(", ")}.`].filter(Boolean);
  if (!status.error) {
    samples = new Map(status.queues.map((queue) => [queue.name, [...(samples.get(queue.name) ?? []), queue].slice(-SAMPLES)]));
    [latest, readAt] = [status, Date.now() - status.age_seconds * 1000];
    drawQueues();
  }
  drawBanners();
}

// The controls live in the address, so that a reload or a link keeps them.
const saved = new URLSearchParams(location.hash.slice(1));
for (const [id, property] of Object.entries(CONTROLS)) {
  byId(id)[property] = saved.get(id) ?? "";
  byId(id).addEventListener("input", () => {
    byId(id)[property] ? saved.set(id, byId(id)[property]) : saved.delete(id);
    history.replaceState(null, "", `#${saved}`);
    drawQueues();
  });
}
["click", "keydown"].forEach((kind) => document.addEventListener(kind, copy));
setInterval(drawBanners, 1000);
refresh();
