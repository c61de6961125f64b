// Publishes one message to a topic: node producer.mjs TOPIC_ARN ROUTING_KEY BODY
import { randomUUID } from "node:crypto";
import { SNS } from "@aws-sdk/client-sns";

const [topic, key, body] = process.argv.slice(2);
const words = key.split(".").length;
// A FIFO topic needs both. This group suits `order_by: routing_key`; `hopgate route` shows yours.
const ids = { MessageGroupId: key, MessageDeduplicationId: randomUUID() };
await new SNS().publish({
  TopicArn: topic,
  Message: body,
  MessageAttributes: {
    routing_key: { DataType: "String", StringValue: key },
    routing_path: { DataType: "String", StringValue: `${words}.${key}.${words}` },
  },
  ...(topic.endsWith(".fifo") && ids),
});
