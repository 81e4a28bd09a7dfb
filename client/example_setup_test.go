package client_test

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/agent"
	"github.com/muster/muster/server/member"
)

// connect starts a member for one example. A real program calls client.New with
// its cluster's endpoints.
func connect() (c *client.Client, ctx context.Context, stop func()) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	dir, err := os.MkdirTemp("", "muster-example-")
	check(err)
	configs, err := member.Loopback(ctx, 1, dir)
	check(err)
	running, err := member.Start(ctx, configs[0])
	check(err)
	c, err = client.New(client.Config{Endpoints: running.Endpoints()})
	check(err)
	_, err = c.Members(ctx) // so that no example's deadline covers the first election
	check(err)
	return c, ctx, func() {
		cancel()
		check(errors.Join(c.Close(), running.Close(), os.RemoveAll(dir)))
	}
}

// connectWithAgent also starts an agent, as "muster dev" does.
func connectWithAgent() (c *client.Client, ctx context.Context, stop func()) {
	c, ctx, stopMember := connect()
	dir, err := os.MkdirTemp("", "muster-example-")
	check(err)
	life, cancel := context.WithCancel(ctx)
	registered, ended := make(chan struct{}, 1), make(chan error, 1)
	go func() {
		ended <- agent.Run(life, agent.Config{
			Client: c, Name: "gpu1", TTL: time.Minute, WorkDir: dir, KeepFor: agent.DefaultKeepFor,
			KeepBytes: agent.DefaultKeepBytes,
			Env:       agent.Inheritable(os.Environ(), nil), Logger: hclog.NewNullLogger(),
			Registered: func() { registered <- struct{}{} },
		})
	}()
	select {
	case <-registered:
	case err := <-ended:
		panic(err)
	}
	return c, ctx, func() {
		cancel()
		check(errors.Join(<-ended, os.RemoveAll(dir)))
		stopMember()
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
