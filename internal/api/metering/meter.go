package metering

import (
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"golang.org/x/time/rate"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/logqueue"
	pb "github.com/muster/muster/proto/muster/v1"
)

// LogPeriod is how often one kind of refusal may reach the log.
const LogPeriod = 10 * time.Second

// LatencyBuckets run from 0.125 ms to 8 s.
var LatencyBuckets = prometheus.ExponentialBuckets(0.000125, 2, 17)

// refusals are the codes of calls that met a limit.
var refusals = []pb.Code{pb.Code_CODE_TOO_LARGE, pb.Code_CODE_TOO_MANY, pb.Code_CODE_NO_SPACE, pb.Code_CODE_BUSY}

// droppedLogLines belongs to the process. It is exported with the Meter, which a member and a proxy each have.
var droppedLogLines = prometheus.NewCounterFunc(prometheus.CounterOpts{
	Name: "muster_log_lines_dropped_total", Help: "Log lines that a stalled or failing output did not take.",
}, func() float64 { return float64(logqueue.Dropped()) })

var processStart = time.Now()

// Moment is a reading of the monotonic clock, at half the cost of a time.Time.
type Moment time.Duration

// Now reads the clock.
func Now() Moment { return Moment(time.Since(processStart)) }

// Meter counts and times calls. A nil Meter does nothing.
type Meter struct {
	logger    hclog.Logger
	durations *prometheus.HistogramVec
	byKind    map[request.Kind]prometheus.Observer
	errors    *prometheus.CounterVec
	logged    map[pb.Code]*rate.Sometimes
}

// NewMeter returns a Meter, which is still to be registered.
func NewMeter(logger hclog.Logger) *Meter {
	m := &Meter{
		logger: logger, logged: map[pb.Code]*rate.Sometimes{},
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "muster_request_duration_seconds", Help: "How long reads of keys, writes and renewals took.",
			Buckets: LatencyBuckets,
		}, []string{"kind"}),
		errors: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "muster_request_errors_total", Help: "Calls, waits and watches that failed or were refused.",
		}, []string{"code"}),
	}
	m.byKind = map[request.Kind]prometheus.Observer{
		request.Read: m.durations.WithLabelValues("read"), request.Write: m.durations.WithLabelValues("write"),
		request.Renewal: m.durations.WithLabelValues("renewal"),
	}
	for _, code := range refusals {
		m.errors.WithLabelValues(Label(code, "CODE_")) // an alert misses the first step of a series that begins at one
		m.logged[code] = &rate.Sometimes{Interval: LogPeriod}
	}
	return m
}

// Label is an enum's name as a metric has it: CODE_NO_SPACE is no_space.
func Label(value interface{ String() string }, prefix string) string {
	return strings.ToLower(strings.TrimPrefix(value.String(), prefix))
}

// Observe notes a call that has been answered. err may be nil.
func (m *Meter) Observe(kind request.Kind, took Moment, err *pb.Error) {
	if m != nil {
		m.byKind[kind].Observe(time.Duration(took).Seconds())
		_ = m.Failed(err)
	}
}

// Failed counts err, unless it is nil, and returns it. A refusal also goes to the
// log now and then, since etcd's clients are told only etcd's words for it.
func (m *Meter) Failed(err *pb.Error) *pb.Error {
	if m == nil || err == nil {
		return err
	}
	m.errors.WithLabelValues(Label(err.GetCode(), "CODE_")).Inc()
	if sometimes := m.logged[err.GetCode()]; sometimes != nil {
		sometimes.Do(func() { m.logger.Warn("refusing calls", "reason", err.GetMessage()) })
	}
	return err
}

// Counts returns the calls so far, in each of LatencyBuckets and beyond the last.
func (m *Meter) Counts() *pb.CallCounts {
	if m == nil {
		return nil
	}
	return &pb.CallCounts{
		Reads: m.counts(request.Read), Writes: m.counts(request.Write), Renewals: m.counts(request.Renewal),
	}
}

func (m *Meter) counts(kind request.Kind) (counts []uint64) {
	var metric dto.Metric
	_ = m.byKind[kind].(prometheus.Metric).Write(&metric) // a histogram's never fails
	var below uint64
	for _, bucket := range metric.GetHistogram().GetBucket() {
		counts, below = append(counts, bucket.GetCumulativeCount()-below), bucket.GetCumulativeCount()
	}
	return append(counts, metric.GetHistogram().GetSampleCount()-below)
}

// Describe is prometheus.Collector's.
func (m *Meter) Describe(to chan<- *prometheus.Desc) {
	m.durations.Describe(to)
	m.errors.Describe(to)
	droppedLogLines.Describe(to)
}

// Collect is prometheus.Collector's.
func (m *Meter) Collect(to chan<- prometheus.Metric) {
	m.durations.Collect(to)
	m.errors.Collect(to)
	droppedLogLines.Collect(to)
}

// Gauge is a metric that is read when it is asked for.
func Gauge(name, help string, value func() int64) prometheus.Collector {
	options := prometheus.GaugeOpts{Name: name, Help: help}
	return prometheus.NewGaugeFunc(options, func() float64 { return float64(value()) })
}

// Flag is a Gauge of 1 or 0.
func Flag(name, help string, holds func() bool) prometheus.Collector {
	return Gauge(name, help, func() int64 {
		if holds() {
			return 1
		}
		return 0
	})
}
