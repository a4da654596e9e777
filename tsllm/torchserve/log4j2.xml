<?xml version="1.0" encoding="UTF-8"?>
<!-- For `tsllm serve`: no files, and nothing for each call of the handler. Metrics do not depend on this. -->
<Configuration>
  <Appenders>
    <Console name="STDOUT" target="SYSTEM_OUT">
      <PatternLayout pattern="%d{ISO8601} [%-5p] %t %c - %m %throwable{2}{separator( )}%n" alwaysWriteExceptions="false"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info"/>
    <Logger name="io.netty" level="error"/>
    <Logger name="org.apache" level="off"/>
    <Logger name="org.pytorch.serve.wlm.WorkerThread" level="debug">
      <Filters>
        <ThresholdFilter level="error" onMatch="ACCEPT" onMismatch="NEUTRAL"/>
        <RegexFilter regex=".* State change .*" onMatch="ACCEPT" onMismatch="DENY"/>
      </Filters>
    </Logger>
    <Root level="warn">
      <AppenderRef ref="STDOUT"/>
    </Root>
  </Loggers>
</Configuration>
