package register

import (
	"context"
	"sync"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/wake"
)

// keptKey makes the key follow the command's health.
type keptKey struct {
	Config
	registration *client.Registration
	stop         context.CancelFunc
	running      sync.WaitGroup
}

func keep(ctx context.Context, cfg Config) *keptKey {
	k := &keptKey{Config: cfg, registration: cfg.Client.NewRegistration(cfg.TTL)}
	ctx, k.stop = context.WithCancel(ctx)
	k.running.Go(func() {
		if cfg.Health == nil {
			k.publish(ctx)
			return
		}
		for cfg.Health.awaitPass(ctx, cfg.Notify) {
			// The checks go on while an outage holds the write, and can cancel it.
			healthy, cancel := context.WithCancel(ctx)
			var publishing sync.WaitGroup
			publishing.Go(func() { k.publish(healthy) })
			reason := cfg.Health.awaitFailure(ctx)
			cancel()
			publishing.Wait()
			if ctx.Err() == nil {
				k.Notify("removing %s until the health check passes again: %v", k.Key, reason)
				k.end(ctx, k.registration.Abandon)
			}
		}
	})
	return k
}

func (k *keptKey) publish(ctx context.Context) {
	for {
		err := k.registration.Set(ctx, k.Key, []byte(k.Value))
		if err == nil {
			k.Notify("registered %s = %.200s", k.Key, k.Value)
		}
		if err == nil || ctx.Err() != nil {
			return
		}
		k.Notify("could not register %s, and will try again: %v", k.Key, err)
		wake.After(ctx, k.TTL)
	}
}

// withdraw removes the key for good. The key of a failed command is shown as lost.
func (k *keptKey) withdraw(ctx context.Context, failed bool) {
	k.stop()
	k.running.Wait()
	if failed {
		k.end(ctx, k.registration.Abandon)
	} else {
		k.end(ctx, k.registration.Close)
	}
}

func (k *keptKey) end(ctx context.Context, how func(context.Context) error) {
	ctx, cancel := context.WithTimeout(ctx, withdrawTimeout)
	defer cancel()
	if err := how(ctx); err != nil {
		k.Notify("could not remove %s, which will expire within %v: %v", k.Key, k.TTL, err)
	}
}
