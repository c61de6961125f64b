// Prints the messages of an SQS queue that hopgate feeds, until it is empty: node consumer.mjs QUEUE
import { SQS } from "@aws-sdk/client-sqs";

const sqs = new SQS();
const { QueueUrl } = await sqs.getQueueUrl({ QueueName: process.argv[2] });
const request = { QueueUrl, MessageAttributeNames: ["All"], MaxNumberOfMessages: 10, WaitTimeSeconds: 2 };
for (let messages; (messages = (await sqs.receiveMessage(request)).Messages)?.length; ) {
  for (const { Body, MessageAttributes = {}, ReceiptHandle } of messages) {
    const encoding = MessageAttributes.hopgate_encoding?.StringValue;
    const body = encoding === "empty" ? Buffer.alloc(0) : Buffer.from(Body, encoding ?? "utf8");
    console.log(MessageAttributes.routing_key?.StringValue ?? "", body.toString("hex"));
    await sqs.deleteMessage({ QueueUrl, ReceiptHandle }); // the ack
  }
}
