<?php
// A Symfony Messenger application: symfony_app.php worker | send FIRST COUNT.
// BROKER chooses the transport, and SERIALIZER is php or json.

namespace App;

use Symfony\Component\EventDispatcher\EventDispatcher;
use Symfony\Component\Messenger;
use Symfony\Component\Messenger\Bridge;
use Symfony\Component\Messenger\Transport\Serialization;

foreach (['Messenger', 'Messenger/Bridge/Amqp', 'Messenger/Bridge/AmazonSqs', 'Serializer', 'PropertyAccess', 'EventDispatcher'] as $part) {
    require_once "Symfony/Component/$part/autoload.php";
}

class Order
{
    public function __construct(public int $number, public string $note)
    {
    }
}

$serializer = getenv('SERIALIZER') === 'json' ? Serialization\Serializer::create() : new Serialization\PhpSerializer();
$factory = str_starts_with(getenv('BROKER'), 'sqs')
    ? new Bridge\AmazonSqs\Transport\AmazonSqsTransportFactory()
    : new Bridge\Amqp\Transport\AmqpTransportFactory();
$transport = $factory->createTransport(getenv('BROKER'), [], $serializer);

if ($argv[1] === 'worker') {
    $record = fn (Order $order) => file_put_contents(getenv('LEDGER'), "$order->number\n", FILE_APPEND);
    $handlers = new Messenger\Handler\HandlersLocator([Order::class => [$record]]);
    $bus = new Messenger\MessageBus([new Messenger\Middleware\HandleMessageMiddleware($handlers)]);
    $events = new EventDispatcher();
    $events->addSubscriber(new Messenger\EventListener\DispatchPcntlSignalListener());
    $events->addSubscriber(new Messenger\EventListener\StopWorkerOnSigtermSignalListener());
    (new Messenger\Worker(['main' => $transport], $bus, $events))->run(['sleep' => 100000]);
} else {
    foreach (range($argv[2], $argv[2] + $argv[3] - 1) as $number) {
        $stamps = [new Messenger\Stamp\BusNameStamp('bus')];
        if ($number % 4 === 3) {
            $stamps[] = new Messenger\Stamp\DelayStamp(1000);
        }
        // SQS forbids the control character, which only RabbitMQ's producers can send as it is.
        $note = $number % 2 && !str_starts_with(getenv('BROKER'), 'sqs') ? "\x01" : '"é" \\';
        $transport->send(new Messenger\Envelope(new Order($number, $note), $stamps));
    }
}
