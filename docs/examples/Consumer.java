import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.HexFormat;
import java.util.List;
import software.amazon.awssdk.services.sqs.SqsClient;
import software.amazon.awssdk.services.sqs.model.Message;

/** Prints the messages of an SQS queue that hopgate feeds, until it is empty: java Consumer.java QUEUE */
public class Consumer {
    static String attribute(Message message, String name) {
        var value = message.messageAttributes().get(name);
        return value == null ? "" : value.stringValue();
    }

    public static void main(String[] args) {
        try (SqsClient sqs = SqsClient.create()) {
            String url = sqs.getQueueUrl(request -> request.queueName(args[0])).queueUrl();
            List<Message> messages;
            do {
                messages = sqs.receiveMessage(request -> request.queueUrl(url)
                        .messageAttributeNames("All").maxNumberOfMessages(10).waitTimeSeconds(2)).messages();
                for (Message message : messages) {
                    byte[] body = switch (attribute(message, "hopgate_encoding")) {
                        case "base64" -> Base64.getDecoder().decode(message.body());
                        case "empty" -> new byte[0];
                        default -> message.body().getBytes(StandardCharsets.UTF_8);
                    };
                    System.out.println(attribute(message, "routing_key") + " " + HexFormat.of().formatHex(body));
                    sqs.deleteMessage(request -> request.queueUrl(url).receiptHandle(message.receiptHandle())); // the ack
                }
            } while (!messages.isEmpty());
        }
    }
}
