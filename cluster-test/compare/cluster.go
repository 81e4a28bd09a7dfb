package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/muster/muster/internal/tools/bench"
	"github.com/muster/muster/internal/tools/testbed"
)

// trialLimit bounds one side of one trial.
const trialLimit = 15 * time.Minute

// cluster is three members with default flags, of muster or of etcd.
type cluster struct {
	*testbed.Cluster
	side
	ctx context.Context
}

type experiment = func(ctx context.Context, s side) ([]float64, error)

// onCluster makes a trial's run of an experiment that is the same for muster and etcd.
func onCluster(do func(c cluster) ([]float64, error)) experiment {
	return func(ctx context.Context, s side) ([]float64, error) { return s.withCluster(ctx, s.config(s.peer), do) }
}

// onMuster is onCluster for a trial whose peer is not etcd.
func onMuster(do func(c cluster) ([]float64, error)) experiment {
	return func(ctx context.Context, s side) ([]float64, error) { return s.withCluster(ctx, s.config(false), do) }
}

func (s side) config(etcd bool) testbed.Config {
	config := testbed.Config{
		Binary: s.muster, Flags: []string{"--log-store=" + s.logStore}, Dir: s.dir, Size: 3, Direct: true,
	}
	if etcd {
		config.Binary, config.Flags, config.Etcd = s.etcd, nil, true
	}
	return config
}

func (s side) withCluster(
	ctx context.Context, config testbed.Config, do func(c cluster) ([]float64, error),
) ([]float64, error) {
	ctx, cancel := context.WithTimeout(ctx, trialLimit)
	defer cancel()
	members, err := testbed.Start(ctx, config)
	if err != nil {
		return nil, err
	}
	defer members.Close()
	values, err := do(cluster{members, s, ctx})
	return values, errors.Join(err, members.Crashes())
}

// options speak etcd's protocol to every member, and leave their keys behind.
func (c cluster) options(clients int, duration time.Duration) bench.Options {
	options := bench.Defaults()
	options.Protocol, options.Endpoints, options.Keep = bench.Etcd, c.Endpoints(), true
	options.Clients, options.Duration = clients, duration
	return options
}

// metric reads one number from each member. etcd and muster use the same names.
func (c cluster) metric(name string) (sum, highest float64, err error) {
	for _, member := range c.Members {
		value, err := c.scrape(member, name)
		if err != nil {
			return 0, 0, fmt.Errorf("%s of %s: %w", name, member, err)
		}
		sum, highest = sum+value, max(highest, value)
	}
	return sum, highest, nil
}

func (c cluster) scrape(member *testbed.Member, name string) (float64, error) {
	request, err := http.NewRequestWithContext(c.ctx, http.MethodGet, "http://"+member.ListenAddr+"/metrics", nil)
	if err != nil {
		return 0, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(response.Body)
	for _, sample := range families[name].GetMetric() {
		return sample.GetCounter().GetValue() + sample.GetGauge().GetValue(), err
	}
	return 0, errors.Join(err, errors.New("there is no such metric"))
}

// growth is how much a counter, summed over the members, rises while work runs.
func (c cluster) growth(name string, work func() error) (float64, error) {
	before, _, err := c.metric(name)
	if err == nil {
		err = work()
	}
	if err != nil {
		return 0, err
	}
	after, _, err := c.metric(name)
	return after - before, err
}

const (
	cpuSeconds    = "process_cpu_seconds_total"
	residentBytes = "process_resident_memory_bytes"
	megabyte      = 1e6
)

// diskBytes is the size of the first member's files.
func (c cluster) diskBytes() (total float64) {
	// Files come and go as it is walked.
	_ = filepath.WalkDir(c.Members[0].DataDir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			if info, err := entry.Info(); err == nil {
				total += float64(info.Size())
			}
		}
		return nil
	})
	return total
}
