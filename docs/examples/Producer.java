import java.util.Map;
import java.util.UUID;
import software.amazon.awssdk.services.sns.SnsClient;
import software.amazon.awssdk.services.sns.model.MessageAttributeValue;
import software.amazon.awssdk.services.sns.model.PublishRequest;

/** Publishes one message to a topic: java Producer.java TOPIC_ARN ROUTING_KEY BODY */
public class Producer {
    static MessageAttributeValue text(String value) {
        return MessageAttributeValue.builder().dataType("String").stringValue(value).build();
    }

    public static void main(String[] args) {
        String topic = args[0], key = args[1];
        int words = key.split("\\.", -1).length;
        PublishRequest.Builder request = PublishRequest.builder().topicArn(topic).message(args[2])
                .messageAttributes(Map.of("routing_key", text(key), "routing_path", text(words + "." + key + "." + words)));
        if (topic.endsWith(".fifo")) {
            // A FIFO topic needs both. This group suits `order_by: routing_key`; `hopgate route` shows yours.
            request.messageGroupId(key).messageDeduplicationId(UUID.randomUUID().toString());
        }
        try (SnsClient sns = SnsClient.create()) {
            sns.publish(request.build());
        }
    }
}
