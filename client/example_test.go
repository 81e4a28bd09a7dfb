package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/member"
)

// exampleClient starts a member for one example. A real program calls
// client.New with its cluster's endpoints.
func exampleClient() (c *client.Client, ctx context.Context, stop func()) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	dir, err := os.MkdirTemp("", "muster-example-")
	orPanic(err)
	configs, err := member.Loopback(ctx, 1, 0, dir)
	orPanic(err)
	running, err := member.Start(ctx, configs[0])
	orPanic(err)
	c, err = client.New(client.Config{Endpoints: running.Endpoints()})
	orPanic(err)
	return c, ctx, func() {
		cancel()
		orPanic(errors.Join(c.Close(), running.Close(), os.RemoveAll(dir)))
	}
}

func orPanic(err error) {
	if err != nil {
		panic(err)
	}
}

// One process publishes an address, and the others wait for it.
func Example() {
	c, ctx, stop := exampleClient()
	defer stop()
	job := c.WithPrefix("trial1")

	arrived, err := job.Add(ctx, "arrived", 1)
	orPanic(err)
	if arrived == 1 {
		orPanic(job.Set(ctx, "master", []byte("10.0.0.7:29500")))
	}
	master, err := job.WaitGet(ctx, "master")
	orPanic(err)
	fmt.Printf("rank %d, master %s\n", arrived-1, master.Value)
	// Output: rank 0, master 10.0.0.7:29500
}

func ExampleClient_Get() {
	c, ctx, stop := exampleClient()
	defer stop()

	if _, err := c.Get(ctx, "checkpoint"); errors.Is(err, client.ErrKeyNotFound) {
		fmt.Println(err)
	}
	// Output: there is no key "checkpoint"
}

func ExampleClient_SetIfAbsent() {
	c, ctx, stop := exampleClient()
	defer stop()

	for _, host := range []string{"gpu1", "gpu2"} {
		current, won, err := c.SetIfAbsent(ctx, "leader", []byte(host))
		orPanic(err)
		fmt.Printf("%s won: %t, leader: %s\n", host, won, current.Value)
	}
	// Output:
	// gpu1 won: true, leader: gpu1
	// gpu2 won: false, leader: gpu1
}

func ExampleClient_List() {
	c, ctx, stop := exampleClient()
	defer stop()
	orPanic(c.MultiSet(ctx, map[string][]byte{"trial1/b": []byte("2"), "trial1/a": []byte("1"), "trial10/a": nil}))

	for kv, err := range c.WithPrefix("trial1").List(ctx, client.ListOptions{}) {
		orPanic(err)
		fmt.Printf("%s=%s\n", kv.Key, kv.Value)
	}
	// Output:
	// a=1
	// b=2
}

func ExampleClient_Txn() {
	c, ctx, stop := exampleClient()
	defer stop()
	orPanic(c.Set(ctx, "phase", []byte("loading")))

	result, err := c.Txn(ctx, client.
		If(client.ValueOf("phase").Equal([]byte("loading")), client.Absent("abort")).
		Then(client.OpSet("phase", []byte("training")), client.OpAdd("epoch", 1)).
		Else(client.OpGet("phase")))
	orPanic(err)
	fmt.Println(result.Succeeded, result.Results[1].Sum)
	// Output: true 1
}

func ExampleClient_WatchPrefix() {
	c, ctx, stop := exampleClient()
	defer stop()

	watcher, err := c.WatchPrefix(ctx, "servers", client.WatchOptions{})
	orPanic(err)
	defer watcher.Close()
	orPanic(c.Set(ctx, "servers/gpu1", []byte("10.0.0.1:8000")))
	_, err = c.Delete(ctx, "servers/gpu1")
	orPanic(err)

	for event, err := range watcher.Events() {
		orPanic(err)
		if event.Deleted {
			fmt.Println(event.Key, "left")
			break
		}
		fmt.Printf("%s is at %s\n", event.Key, event.Value)
	}
	// Output:
	// servers/gpu1 is at 10.0.0.1:8000
	// servers/gpu1 left
}

func ExampleClient_KeepAlive() {
	c, ctx, stop := exampleClient()
	defer stop()

	lease, err := c.Grant(ctx, 3*time.Second)
	orPanic(err)
	keeper := c.KeepAlive(ctx, lease)
	defer keeper.Stop()
	orPanic(c.Set(ctx, "servers/gpu1", []byte("10.0.0.1:8000"), client.WithLease(lease)))

	orPanic(c.Revoke(ctx, lease)) // as someone else might
	for {
		select {
		case <-keeper.Changed():
			log.Println("uncertain:", keeper.Uncertain())
		case <-keeper.Lost():
			fmt.Println("the lease is lost: register again")
			return
		}
	}
	// Output: the lease is lost: register again
}
