<project xmlns="http://maven.apache.org/POM/4.0.0">
  <!-- Only the libraries for Bridge.java, which runs from source. -->
  <modelVersion>4.0.0</modelVersion>
  <groupId>hopgate</groupId>
  <artifactId>camel-peer</artifactId>
  <version>0</version>
  <properties>
    <camel.version>4.17.0</camel.version>
  </properties>
  <dependencies>
    <dependency>
      <groupId>org.apache.camel</groupId>
      <artifactId>camel-core</artifactId>
      <version>${camel.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.camel</groupId>
      <artifactId>camel-spring-rabbitmq</artifactId>
      <version>${camel.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.camel</groupId>
      <artifactId>camel-aws2-sqs</artifactId>
      <version>${camel.version}</version>
    </dependency>
  </dependencies>
</project>
