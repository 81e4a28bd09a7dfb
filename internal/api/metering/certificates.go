package metering

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// RegisterExpiries adds a gauge for each kind of certificate that a port has. It
// is not in package certs, so that the Go client links no metrics.
func RegisterExpiries(metrics prometheus.Registerer, port string, expiries map[string]func() time.Time) {
	for kind, expiry := range expiries {
		metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name:        "muster_certificate_expiry_timestamp_seconds",
			Help:        "When a certificate in use expires. For a file of CAs, the first of them to do so.",
			ConstLabels: prometheus.Labels{"port": port, "kind": kind},
		}, func() float64 { return float64(expiry().Unix()) }))
	}
}
