package shop;

import io.awspring.cloud.sqs.annotation.SqsListener;
import io.awspring.cloud.sqs.config.SqsBootstrapConfiguration;
import io.awspring.cloud.sqs.config.SqsMessageListenerContainerFactory;
import io.awspring.cloud.sqs.operations.SqsTemplate;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.time.Duration;
import org.springframework.amqp.core.BindingBuilder;
import org.springframework.amqp.core.Declarables;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.TopicExchange;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.support.converter.JacksonJsonMessageConverter;
import org.springframework.boot.autoconfigure.ImportAutoConfiguration;
import org.springframework.boot.rabbitmq.autoconfigure.RabbitAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Import;
import software.amazon.awssdk.services.sqs.SqsAsyncClient;

/** A Spring application: SpringApp worker | send FIRST COUNT. BROKER chooses the transport. */
public class SpringApp {
    public record Order(int number, String note) {}

    static synchronized void record(Order order) throws IOException {
        Path ledger = Path.of(System.getenv("LEDGER"));
        Files.writeString(ledger, order.number() + "\n", StandardOpenOption.CREATE, StandardOpenOption.APPEND);
    }

    /** Producers and consumers alike declare all this whenever they connect. */
    @ImportAutoConfiguration(RabbitAutoConfiguration.class)
    public static class Rabbit {
        @Bean
        Declarables topology() {
            Queue queue = new Queue("orders");
            TopicExchange exchange = new TopicExchange("shop");
            return new Declarables(queue, exchange, BindingBuilder.bind(queue).to(exchange).with("order.*"));
        }

        @Bean
        JacksonJsonMessageConverter converter() {
            return new JacksonJsonMessageConverter();
        }
    }

    public static class OldListener {
        @RabbitListener(queues = "orders")
        public void on(Order order) throws IOException {
            record(order);
        }
    }

    @Import(SqsBootstrapConfiguration.class)
    public static class Sqs {
        @Bean
        SqsMessageListenerContainerFactory<Object> defaultSqsListenerContainerFactory() {
            return SqsMessageListenerContainerFactory.builder()
                    .sqsAsyncClient(SqsAsyncClient.create())
                    .configure(options -> options.pollTimeout(Duration.ofSeconds(1)))
                    .build();
        }
    }

    public static class NewListener {
        @SqsListener("${PREFIX}orders")
        public void on(Order order) throws IOException {
            record(order);
        }
    }

    public static void main(String[] args) throws InterruptedException {
        boolean onSqs = System.getenv("BROKER").startsWith("sqs");
        SpringApplicationBuilder app = new SpringApplicationBuilder(onSqs ? Sqs.class : Rabbit.class)
                .properties("spring.rabbitmq.addresses=${BROKER}", "logging.level.root=warn");
        if (args[0].equals("worker")) {
            app.sources(onSqs ? NewListener.class : OldListener.class).run();
            Thread.currentThread().join();
        }
        RabbitTemplate rabbit = onSqs ? null : app.run().getBean(RabbitTemplate.class);
        SqsTemplate sqs = onSqs ? SqsTemplate.newTemplate(SqsAsyncClient.create()) : null;
        int first = Integer.parseInt(args[1]);
        for (int number = first; number < first + Integer.parseInt(args[2]); number++) {
            Order order = new Order(number, "\"é\"");
            if (onSqs) {
                sqs.send(System.getenv("PREFIX") + "orders", order);
            } else {
                rabbit.convertAndSend("shop", "order.paid", order);
            }
        }
        System.exit(0);
    }
}
