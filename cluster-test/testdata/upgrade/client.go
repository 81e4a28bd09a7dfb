// This program is compiled against the release's Go client. It counts below the
// prefix in its first argument, under a lease and a watch, until the file in its
// second exists. It fails at the first call that fails or gives a wrong answer.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster/client"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx := context.Background()
	store := must(client.New(client.Config{
		Endpoints: strings.Split(os.Getenv("MUSTER_ENDPOINTS"), ","),
		User:      os.Getenv("MUSTER_USER"), Password: os.Getenv("MUSTER_PASSWORD"),
	})).WithPrefix(os.Args[1])
	lease := must(store.Grant(ctx, 30*time.Second))
	keeper := store.KeepAlive(ctx, lease)
	must(0, store.Set(ctx, "alive", []byte("yes"), client.WithLease(lease)))
	watcher := must(store.Watch(ctx, "count", client.WatchOptions{}))

	for step := int64(1); ; step++ {
		if sum := must(store.Add(ctx, "count", 1)); sum != step {
			log.Fatalf("%d adds came to %d", step, sum)
		}
		if events := must(watcher.Next()); len(events) != 1 || string(events[0].Value) != strconv.FormatInt(step, 10) {
			log.Fatalf("add %d was reported as %v", step, events)
		}
		if alive := must(store.Get(ctx, "alive")); alive.Lease != lease {
			log.Fatalf("the leased key is %v", alive)
		}
		fmt.Println("step", step)
		if _, err := os.Stat(os.Args[2]); err == nil {
			break
		}
		time.Sleep(50 * time.Millisecond)
	}
	keeper.Stop()
	must(0, store.Revoke(ctx, lease))
}
