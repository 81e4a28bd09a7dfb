package main

import (
	"context"
	"errors"
	"sync"
	"time"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/wake"
)

const (
	// offerInterval is how often each survivor is offered a write. Earlier ones stay open, so
	// that the figure depends on no client's timeout, which would suit one store or the other.
	offerInterval = 50 * time.Millisecond
	warmUp        = 5 * time.Second
	resumeLimit   = time.Minute
)

// machines are slower than this one, by a delay to each sync and a round trip between members.
type machines struct{ sync, roundTrip time.Duration }

// writesResume times, from the death of the leader, the first write that is both sent and acknowledged after it.
func (m machines) writesResume(ctx context.Context, s side) ([]float64, error) {
	config := s.config(s.peer)
	config.Direct = m.roundTrip == 0
	if m.sync > 0 {
		var err error
		if config.Binary, err = testbed.WithSlowSyncs(s.dir, config.Binary, m.sync); err != nil {
			return nil, err
		}
	}
	return s.withCluster(ctx, config, func(c cluster) ([]float64, error) {
		if m.roundTrip > 0 {
			c.Distance(m.roundTrip)
		}
		took, err := c.timeResumption()
		return []float64{1000 * took.Seconds()}, err
	})
}

func (c cluster) timeResumption() (time.Duration, error) {
	stores := map[*testbed.Member]etcd.KVClient{}
	for _, member := range c.Members {
		channel, err := grpc.NewClient("passthrough:///"+member.ListenAddr,
			grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			return 0, err
		}
		defer channel.Close()
		stores[member] = etcd.NewKVClient(channel)
	}
	ctx, cancel := context.WithTimeout(c.ctx, warmUp+resumeLimit)
	var writers sync.WaitGroup
	defer writers.Wait()
	defer cancel()
	put := func(store etcd.KVClient) error {
		_, err := store.Put(ctx, &etcd.PutRequest{Key: []byte("k"), Value: []byte("v")})
		return err
	}
	// The leader dies under load, with writes on their way to its disk and to the others'.
	for _, store := range stores {
		writers.Go(func() {
			for put(store) == nil && ctx.Err() == nil {
				continue
			}
		})
	}
	wake.After(ctx, warmUp)
	leader, err := c.Leader(ctx)
	if err != nil {
		return 0, err
	}
	died := time.Now()
	resumed := make(chan time.Duration, 1)
	leader.Kill()
	for {
		for _, survivor := range c.Others(leader) {
			writers.Go(func() {
				if put(stores[survivor]) == nil {
					select {
					case resumed <- time.Since(died):
					default:
					}
				}
			})
		}
		select {
		case took := <-resumed:
			return took, nil
		case <-time.After(offerInterval):
		case <-ctx.Done():
			return 0, errors.New("writes did not resume")
		}
	}
}
