// Apache Camel from the queue q to the SQS queue whose URL is the argument.
//
// This is its fastest form, and it is not safe: the aggregator acks a message before its batch is sent.

import java.net.URI;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import org.apache.camel.builder.AggregationStrategies;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.impl.DefaultCamelContext;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import software.amazon.awssdk.http.apache.ApacheHttpClient;
import software.amazon.awssdk.services.sqs.SqsClient;

public class Bridge {
  static final int SENDERS = 128;

  public static void main(String[] arguments) throws Exception {
    var sqs = SqsClient.builder()
        .httpClientBuilder(ApacheHttpClient.builder().maxConnections(SENDERS))
        .checksumValidationEnabled(false);
    var camel = new DefaultCamelContext();
    camel.getRegistry().bind("sqs", sqs.build());
    camel.getRegistry().bind("broker", new CachingConnectionFactory(URI.create(System.getenv("RABBITMQ_URL"))));
    var senders = new ThreadPoolExecutor(
        SENDERS, SENDERS, 0, TimeUnit.SECONDS, new ArrayBlockingQueue<>(10_000), new ThreadPoolExecutor.CallerRunsPolicy());
    RouteBuilder.addRoutes(camel, routes -> routes
        .from("spring-rabbitmq:x?queues=q&autoDeclare=false&connectionFactory=#broker&prefetchCount=2000")
        .convertBodyTo(String.class)
        .aggregate(routes.constant(1), AggregationStrategies.groupedBody())
        .completionSize(10)
        .completionInterval(100)
        .executorService(senders)
        .to("aws2-sqs:q?amazonSQSClient=#sqs&operation=sendBatchMessage&queueUrl=" + arguments[0]));
    camel.start();
    Thread.currentThread().join();
  }
}
