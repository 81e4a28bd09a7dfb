package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/internal/tools/bench"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/wake"
)

var kill, freeze = (*testbed.Member).Kill, (*testbed.Member).Pause

// failLeaderDuring runs a work, and injects a fault into the leader a third of the way through.
func (c cluster) failLeaderDuring(
	fault func(*testbed.Member), work string, options bench.Options,
) (bench.Result, error) {
	leader, err := c.Leader(c.ctx)
	if err != nil {
		return bench.Result{}, err
	}
	var strike *time.Timer
	options.Started = func() { strike = time.AfterFunc(options.Duration/3, func() { fault(leader) }) }
	result, err := bench.Run(c.ctx, work, options)
	if strike != nil && strike.Stop() {
		err = errors.Join(err, errors.New("the work ended before the fault"))
	}
	return result, err
}

func writeGap(fault func(*testbed.Member)) func(cluster) ([]float64, error) {
	return func(c cluster) ([]float64, error) {
		result, err := c.failLeaderDuring(fault, "failover", c.options(1, burst))
		if err == nil && result.Lost > 0 {
			err = fmt.Errorf("%d acknowledged writes were lost", result.Lost)
		}
		return []float64{result.MaxMillis}, err
	}
}

func leasesOutliveLeader(c cluster) ([]float64, error) {
	options := c.options(100_000, time.Minute)
	options.Protocol = bench.Native
	result, err := c.failLeaderDuring(kill, "leases", options)
	return []float64{float64(result.Lost)}, err
}

// followerRejoins times a restart after an absence in which one client kept writing.
func followerRejoins(c cluster) ([]float64, error) {
	leader, err := c.Leader(c.ctx)
	if err != nil {
		return nil, err
	}
	away := c.Others(leader)[0]
	away.Kill()
	options := c.options(1, 15*time.Second)
	options.Endpoints = []string{leader.Endpoint}
	if _, err := bench.Run(c.ctx, "put", options); err != nil {
		return nil, err
	}
	took, err := c.timeRestart(away)
	return []float64{1000 * took.Seconds()}, err
}

func millionKeys(c cluster) ([]float64, error) {
	options := c.options(512, 10*time.Minute)
	options.Keys, options.Count = 1_000_000, 1_000_000
	if _, err := bench.Run(c.ctx, "put", options); err != nil {
		return nil, err
	}
	resident, _, err := c.metric(residentBytes)
	if err != nil {
		return nil, err
	}
	c.KillAll()
	took, err := c.timeRestart(c.Members...)
	return []float64{resident / float64(len(c.Members)) / megabyte, took.Seconds()}, err
}

// timeRestart starts members that are down, and waits until each has served a linearizable read.
func (c cluster) timeRestart(members ...*testbed.Member) (time.Duration, error) {
	began := time.Now()
	if err := c.Restart(); err != nil {
		return 0, err
	}
	for _, member := range members {
		for readOnce(c.ctx, member) != nil {
			if !wake.After(c.ctx, 10*time.Millisecond) {
				return 0, c.ctx.Err()
			}
		}
	}
	return time.Since(began), nil
}

// readOnce uses a new channel, which has no back-off from the attempts before.
func readOnce(ctx context.Context, member *testbed.Member) error {
	channel, err := grpc.NewClient("passthrough:///"+member.Endpoint,
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer channel.Close()
	// etcd drops a read that it gets before it knows the leader, and retries late.
	ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	_, err = etcd.NewKVClient(channel).Range(ctx, &etcd.RangeRequest{Key: []byte("k")})
	return err
}
