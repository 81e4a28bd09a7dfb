package main

import (
	"errors"
	"time"

	"github.com/muster/muster/internal/tools/bench"
	"github.com/muster/muster/internal/util/wake"
)

// burst is how long a rate is measured for.
const burst = 4 * time.Second

func rateAndTail(work string, clients int) func(cluster) ([]float64, error) {
	return func(c cluster) ([]float64, error) {
		result, err := bench.Run(c.ctx, work, c.options(clients, burst))
		return []float64{result.PerSecond, result.P99Millis}, err
	}
}

// putCost runs long enough for both sides to take snapshots.
func putCost(clients int) func(cluster) ([]float64, error) {
	return func(c cluster) ([]float64, error) {
		var result bench.Result
		seconds, err := c.growth(cpuSeconds, func() (err error) {
			result, err = bench.Run(c.ctx, "put", c.options(clients, 3*burst))
			return err
		})
		return []float64{result.PerSecond, result.P99Millis, 1e6 * seconds / float64(result.Operations)}, err
	}
}

func gets(c cluster) ([]float64, error) {
	many, manyErr := bench.Run(c.ctx, "get", c.options(256, burst/2))
	one, oneErr := bench.Run(c.ctx, "get", c.options(1, burst/2))
	return []float64{many.PerSecond, one.PerSecond}, errors.Join(manyErr, oneErr)
}

func etcdBarrier(c cluster) ([]float64, error) {
	result, err := bench.Run(c.ctx, "barrier", c.options(8192, time.Minute))
	return []float64{result.P50Millis, float64(result.Refused)}, err
}

// nativeWrites has all callers share one client, as a process would.
func nativeWrites(c cluster) ([]float64, error) {
	options := c.options(512, burst)
	if c.peer {
		puts, err := bench.Run(c.ctx, "put", options)
		return []float64{puts.PerSecond, puts.PerSecond}, err
	}
	options.Protocol, options.Connections = bench.Native, 1
	sets, setErr := bench.Run(c.ctx, "put", options)
	adds, addErr := bench.Run(c.ctx, "add", options)
	return []float64{sets.PerSecond, adds.PerSecond}, errors.Join(setErr, addErr)
}

func followerWakes(c cluster) ([]float64, error) {
	leader, err := c.Leader(c.ctx)
	if err != nil {
		return nil, err
	}
	options := c.options(1, burst)
	options.Endpoints = []string{leader.Endpoint, c.Others(leader)[0].Endpoint}
	result, err := bench.Run(c.ctx, "wake", options)
	return []float64{result.P50Millis, result.P99Millis}, err
}

func hostsJoin(c cluster) ([]float64, error) {
	const hosts = 12288
	var seconds []float64
	for _, count := range []int{hosts / 10, hosts} {
		options := c.options(count, time.Minute)
		options.Protocol = bench.Native
		result, err := bench.Run(c.ctx, "join", options)
		if err != nil {
			return nil, err
		}
		seconds = append(seconds, result.Seconds)
	}
	return []float64{seconds[1], seconds[1] / seconds[0]}, nil
}

// overwrites samples once a second, because memory and disk rise and fall with
// garbage collection and snapshots.
func overwrites(c cluster) ([]float64, error) {
	const total = 10_000_000
	options := c.options(512, 10*time.Minute)
	options.Protocol, options.Keys, options.Count = bench.Native, 1000, total
	var memory, disk [2]float64
	var sampling error
	options.Progress = func(operations int64) {
		half := min(2*operations/total, 1)
		_, resident, err := c.metric(residentBytes)
		memory[half], disk[half], sampling = max(memory[half], resident), max(disk[half], c.diskBytes()),
			errors.Join(sampling, err)
	}
	result, err := bench.Run(c.ctx, "put", options)
	if err == nil && result.Operations < total {
		err = errors.New("time ran out")
	}
	return []float64{memory[1] / memory[0], disk[1] / disk[0]}, errors.Join(err, sampling)
}

func idleCPU(c cluster) ([]float64, error) {
	const settle, watch = 2 * time.Second, 15 * time.Second
	wake.After(c.ctx, settle)
	seconds, err := c.growth(cpuSeconds, func() error {
		wake.After(c.ctx, watch)
		return c.ctx.Err()
	})
	return []float64{100 * seconds / watch.Seconds()}, err
}

// saturated has 2,048 connections write as fast as they can.
func saturated(c cluster) ([]float64, error) {
	options := c.options(2048, 5*time.Minute)
	options.Connections = options.Clients
	changes, err := c.growth("muster_raft_term", func() error {
		_, err := bench.Run(c.ctx, "put", options)
		return err
	})
	return []float64{changes / float64(len(c.Members))}, err
}
