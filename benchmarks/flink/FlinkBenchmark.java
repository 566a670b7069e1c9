import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.datagen.source.DataGeneratorSource;
import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.core.memory.MemorySegmentFactory;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.sink.DynamicTableSink;
import org.apache.flink.table.connector.sink.SinkV2Provider;
import org.apache.flink.table.data.DecimalData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.TimestampData;
import org.apache.flink.table.data.binary.BinaryRowData;
import org.apache.flink.table.data.binary.BinarySegmentUtils;
import org.apache.flink.table.data.binary.BinaryStringData;
import org.apache.flink.table.factories.DynamicTableSinkFactory;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.runtime.typeutils.RowDataSerializer;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.types.RowKind;

/**
 * Times SQL scripts on an embedded Flink cluster. The view `input` reads preloaded rows in Flink's binary format.
 *
 * <p>Arguments: a file that declares the table `stored`, the event time, its watermark, then the scripts. Each
 * run prints its script's name, its parallelism, the seconds from its first row to its last result, and a digest.
 */
public class FlinkBenchmark {
    static final Map<String, String> SETTINGS = Map.of(
            "rest.address", "127.0.0.1",
            "rest.bind-address", "127.0.0.1",
            "jobmanager.bind-host", "127.0.0.1",
            "taskmanager.bind-host", "127.0.0.1",
            "taskmanager.host", "127.0.0.1",
            "taskmanager.memory.managed.size", "512m",
            "table.local-time-zone", "UTC",
            "pipeline.object-reuse", "true");
    /** A run shorter than this is repeated, since JIT compilation may have been incomplete. */
    static final double MIN_RUN_SECONDS = 10;
    static final int PAGE_BYTES = 1 << 26;
    static final List<MemorySegment> pages = new ArrayList<>();
    /** Three entries for each row: its page index, its offset and its size in bytes. */
    static int[] rowLocations = new int[3];
    static int rowCount;
    static int pageOffset = PAGE_BYTES;
    static final AtomicLong startNanos = new AtomicLong();
    static final AtomicLong endNanos = new AtomicLong();
    static final ConcurrentLinkedQueue<double[]> digests = new ConcurrentLinkedQueue<>();

    public static void main(String[] arguments) throws Exception {
        RowType type = loadRows(Files.readString(Path.of(arguments[0])));
        Schema schema = Schema.newBuilder()
                .columnByExpression("event_time", arguments[1]).watermark("event_time", arguments[2]).build();
        for (String file : Arrays.copyOfRange(arguments, 3, arguments.length)) {
            String script = Files.readString(Path.of(file));
            timeScript(script, type, schema, 1, rowCount / 8); // Warms up the JIT compiler.
            for (int parallelism = 1; parallelism <= Runtime.getRuntime().availableProcessors(); parallelism *= 2) {
                double seconds = timeScript(script, type, schema, parallelism, rowCount);
                if (seconds < MIN_RUN_SECONDS) seconds = Math.min(seconds, timeScript(script, type, schema, parallelism, rowCount));
                String digest = IntStream.range(0, digests.peek().length)
                        .mapToObj(index -> String.valueOf(digests.stream().mapToDouble(sums -> sums[index]).sum()))
                        .collect(Collectors.joining(" "));
                System.out.println(Path.of(file).getFileName() + " " + parallelism + " " + seconds + " " + digest);
            }
        }
        System.exit(0);
    }

    static StreamExecutionEnvironment createEnvironment(int parallelism) {
        return StreamExecutionEnvironment.createLocalEnvironment(parallelism, Configuration.fromMap(SETTINGS));
    }

    static RowType loadRows(String declaration) throws Exception {
        var environment = createEnvironment(1);
        var tables = StreamTableEnvironment.create(environment);
        tables.executeSql(declaration);
        Table stored = tables.from("stored");
        var dataType = stored.getResolvedSchema().toPhysicalRowDataType().bridgedTo(RowData.class);
        RowType type = (RowType) dataType.getLogicalType();
        tables.<RowData>toDataStream(stored, dataType).sinkTo(context -> new PageWriter(type));
        environment.execute();
        return type;
    }

    static double timeScript(String script, RowType type, Schema schema, int parallelism, int inputRowCount) throws Exception {
        var environment = createEnvironment(parallelism);
        var tables = StreamTableEnvironment.create(environment);
        // Each reader maps its range of numbers to every n-th row, so that all watermarks advance together.
        int rowsPerReader = inputRowCount / parallelism;
        var source = new DataGeneratorSource<RowData>(
                number -> getRow((int) (number % rowsPerReader * parallelism + number / rowsPerReader), type.getFieldCount()),
                (long) rowsPerReader * parallelism, InternalTypeInfo.of(type));
        tables.createTemporaryView("input", environment.fromSource(source, WatermarkStrategy.noWatermarks(), "memory"), schema);
        tables.createTemporarySystemFunction("side_value", SideValue.class);
        String[] statements = script.strip().split(";\\s*");
        for (String statement : Arrays.copyOf(statements, statements.length - 1)) {
            String[] quoted = statement.split("'");
            if (statement.startsWith("SET ")) tables.getConfig().set(quoted[1], quoted[3]);
            else tables.executeSql(statement);
        }
        Table query = tables.sqlQuery(statements[statements.length - 1]);
        startNanos.set(0);
        digests.clear();
        System.gc();
        query.executeInsert(TableDescriptor.forConnector("digest").build()).await();
        return (endNanos.get() - startNanos.get()) / 1e9;
    }

    static RowData getRow(int number, int arity) {
        if (startNanos.get() == 0) startNanos.set(System.nanoTime());
        var row = new BinaryRowData(arity);
        row.pointTo(pages.get(rowLocations[3 * number]), rowLocations[3 * number + 1], rowLocations[3 * number + 2]);
        return row;
    }

    static class PageWriter implements SinkWriter<RowData> {
        final RowDataSerializer serializer;

        PageWriter(RowType type) {
            serializer = new RowDataSerializer(type);
        }

        public void write(RowData row, Context context) {
            BinaryRowData binary = serializer.toBinaryRow(row);
            int size = binary.getSizeInBytes();
            if (pageOffset + size > PAGE_BYTES) {
                pages.add(MemorySegmentFactory.allocateUnpooledSegment(PAGE_BYTES));
                pageOffset = 0;
            }
            if (rowLocations.length == 3 * rowCount) rowLocations = Arrays.copyOf(rowLocations, 2 * rowLocations.length);
            pages.get(pages.size() - 1).put(pageOffset, BinarySegmentUtils.copyToBytes(binary.getSegments(), binary.getOffset(), size));
            System.arraycopy(new int[] {pages.size() - 1, pageOffset, size}, 0, rowLocations, 3 * rowCount++, 3);
            pageOffset += size;
        }

        public void flush(boolean isEnd) {}

        public void close() {}
    }

    public static class DigestSinkFactory implements DynamicTableSinkFactory {
        public String factoryIdentifier() { return "digest"; }

        public Set<ConfigOption<?>> requiredOptions() { return Set.of(); }

        public Set<ConfigOption<?>> optionalOptions() { return Set.of(); }

        public DynamicTableSink createDynamicTableSink(Context context) {
            return new DigestSink((RowType) context.getPhysicalRowDataType().getLogicalType());
        }
    }

    record DigestSink(RowType type) implements DynamicTableSink {
        public ChangelogMode getChangelogMode(ChangelogMode requestedMode) { return ChangelogMode.all(); }

        public DynamicTableSink copy() { return this; }

        public String asSummaryString() { return "digest"; }

        public SinkRuntimeProvider getSinkRuntimeProvider(Context context) {
            RowType rowType = type;
            return SinkV2Provider.of(start -> new DigestWriter(rowType));
        }
    }

    /** Computes `harness.compute_digest` with string lengths: the row count and column sums, net of retractions. */
    static class DigestWriter implements SinkWriter<RowData> {
        final RowData.FieldGetter[] getters;
        final double[] sums;

        DigestWriter(RowType type) {
            getters = IntStream.range(0, type.getFieldCount())
                    .mapToObj(index -> RowData.createFieldGetter(type.getTypeAt(index), index)).toArray(RowData.FieldGetter[]::new);
            sums = new double[1 + getters.length];
        }

        public void write(RowData row, Context context) {
            int sign = row.getRowKind() == RowKind.INSERT || row.getRowKind() == RowKind.UPDATE_AFTER ? 1 : -1;
            sums[0] += sign;
            for (int index = 0; index < getters.length; index++) {
                Object value = getters[index].getFieldOrNull(row);
                if (value instanceof Number number) sums[index + 1] += sign * number.doubleValue();
                else if (value instanceof TimestampData time) sums[index + 1] += sign * (time.getMillisecond() % 3_600_000) / 1e3;
                else if (value instanceof DecimalData decimal) sums[index + 1] += sign * decimal.toBigDecimal().doubleValue();
                else if (value instanceof BinaryStringData text) sums[index + 1] += sign * text.getSizeInBytes();
                else if (value != null) sums[index + 1] += sign;
            }
        }

        public void flush(boolean isEnd) {}

        public void close() {
            endNanos.accumulateAndGet(System.nanoTime(), Math::max);
            digests.add(sums);
        }
    }

    /** Stands in for a lookup source, which would need a custom connector and could be no faster. */
    public static class SideValue extends ScalarFunction {
        static final Map<Long, String> VALUES = IntStream.range(0, 10_000).boxed().collect(Collectors.toMap(Long::valueOf, String::valueOf));

        public String eval(Long key) {
            return VALUES.get(key);
        }
    }
}
