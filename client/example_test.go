package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/muster/muster/client"
	pb "github.com/muster/muster/proto/muster/v1"
)

// One process publishes an address, and the others wait for it.
//
// In every example, connect returns a Client from New and a context with a
// deadline, and check panics on an error.
func Example() {
	c, ctx, stop := connect()
	defer stop()
	job := c.WithPrefix("trial1")

	arrived, err := job.Add(ctx, "arrived", 1)
	check(err)
	if arrived == 1 {
		check(job.Set(ctx, "master", []byte("10.0.0.7:29500")))
	}
	master, err := job.WaitGet(ctx, "master")
	check(err)
	fmt.Printf("rank %d, master %s\n", arrived-1, master.Value)
	// Output: rank 0, master 10.0.0.7:29500
}

func ExampleClient_Get() {
	c, ctx, stop := connect()
	defer stop()

	if _, err := c.Get(ctx, "checkpoint"); errors.Is(err, client.ErrKeyNotFound) {
		fmt.Println(err)
	}
	// Output: there is no key "checkpoint"
}

func ExampleClient_SetIfAbsent() {
	c, ctx, stop := connect()
	defer stop()

	for _, host := range []string{"gpu1", "gpu2"} {
		current, won, err := c.SetIfAbsent(ctx, "leader", []byte(host))
		check(err)
		fmt.Printf("%s won: %t, leader: %s\n", host, won, current.Value)
	}
	// Output:
	// gpu1 won: true, leader: gpu1
	// gpu2 won: false, leader: gpu1
}

func ExampleClient_List() {
	c, ctx, stop := connect()
	defer stop()
	check(c.MultiSet(ctx, map[string][]byte{"trial1/b": []byte("2"), "trial1/a": []byte("1"), "trial10/a": nil}))

	for kv, err := range c.WithPrefix("trial1").List(ctx, client.ListOptions{}) {
		check(err)
		fmt.Printf("%s=%s\n", kv.Key, kv.Value)
	}
	// Output:
	// a=1
	// b=2
}

func ExampleClient_Txn() {
	c, ctx, stop := connect()
	defer stop()
	check(c.Set(ctx, "phase", []byte("loading")))

	result, err := c.Txn(ctx, client.
		If(client.ValueOf("phase").Equal([]byte("loading")), client.Absent("abort")).
		Then(client.OpSet("phase", []byte("training")), client.OpAdd("epoch", 1)).
		Else(client.OpGet("phase")))
	check(err)
	fmt.Println(result.Succeeded, result.Results[1].Sum)
	// Output: true 1
}

func ExampleClient_WatchPrefix() {
	c, ctx, stop := connect()
	defer stop()

	watcher, err := c.WatchPrefix(ctx, "servers", client.WatchOptions{})
	check(err)
	defer watcher.Close()
	check(c.Set(ctx, "servers/gpu1", []byte("10.0.0.1:8000")))
	_, err = c.Delete(ctx, "servers/gpu1")
	check(err)

	for event, err := range watcher.Events() {
		check(err)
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
	c, ctx, stop := connect()
	defer stop()

	lease, err := c.Grant(ctx, 3*time.Second)
	check(err)
	keeper := c.KeepAlive(ctx, lease)
	defer keeper.Stop()
	check(c.Set(ctx, "servers/gpu1", []byte("10.0.0.1:8000"), client.WithLease(lease)))

	check(c.Revoke(ctx, lease)) // as someone else might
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

// Each rank brings its address, and leaves with everyone's.
func ExampleClient_Gather() {
	c, ctx, stop := connect()
	defer stop()

	gathered := make(chan [][]byte)
	for rank, address := range []string{"10.0.0.1:9000", "10.0.0.2:9000"} {
		go func() { // as each process would
			all, err := c.Gather(ctx, "addresses", client.Arrival{
				Size: 2, Ranks: []int{rank}, Values: [][]byte{[]byte(address)},
			})
			check(err)
			gathered <- all
		}()
	}
	fmt.Printf("%s\n%s\n", <-gathered, <-gathered)
	// Output:
	// [10.0.0.1:9000 10.0.0.2:9000]
	// [10.0.0.1:9000 10.0.0.2:9000]
}

// A barrier that times out names the absent.
func ExampleClient_Barrier() {
	c, ctx, stop := connect()
	defer stop()

	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	err := c.Barrier(ctx, "loaded", client.Arrival{Size: 8, Ranks: []int{0, 1, 2, 3}})
	if late, ok := errors.AsType[*client.AbsentError](err); ok {
		fmt.Printf("ranks %d to %d are absent\n", late.Absent[0].First, late.Absent[0].Last)
	}
	// Output: ranks 4 to 7 are absent
}

// Two nodes of eight ranks join a run, and the cluster forms a round of them.
// rendezvous.proto has the rest of what a launcher does.
func ExampleClient_Do_rendezvous() {
	c, ctx, stop := connect()
	defer stop()

	var view *pb.NodeView
	for _, host := range []string{"gpu1", "gpu2"} { // as each node would
		lease, err := c.Grant(ctx, time.Minute)
		check(err)
		defer c.KeepAlive(ctx, lease).Stop()
		join := &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
			Id:       "my-job",
			Settings: &pb.RunSettings{MinNodes: 2, MaxNodes: 2, JoinTimeoutMs: 60_000},
			Offer:    &pb.NodeOffer{Host: host, Address: host, Port: 29500, Ranks: 8},
			Lease:    int64(lease),
		}}}
		joined, err := c.Do(ctx, &pb.Request{Body: &pb.Request_RendezvousCommand{RendezvousCommand: join}})
		check(err)
		view = joined.GetRendezvous().GetView()
	}

	for view.GetState() == pb.RunState_RUN_STATE_FORMING {
		await := &pb.RendezvousQuery{Query: &pb.RendezvousQuery_AwaitView{AwaitView: &pb.AwaitView{
			Ref: view.GetRef(), AfterEpoch: view.GetEpoch(),
		}}}
		changed, err := c.Do(ctx, &pb.Request{Body: &pb.Request_RendezvousQuery{RendezvousQuery: await}})
		check(err)
		view = changed.GetRendezvous().GetView()
	}
	round := view.GetAssignment()
	fmt.Printf("round %d: ranks from %d of %d, master %s\n",
		round.GetRound(), round.GetFirstRank(), round.GetWorldSize(), round.GetMasterAddress())

	// The round's own keys. Once it has ended, this view fails with ErrFenced.
	store := c.WithPrefix(round.GetNamespace()).WithFence(round.GetFence())
	check(store.Set(ctx, "step", []byte("0")))
	// Output: round 1: ranks from 8 of 16, master gpu1
}

// A folder is run on a node, and its output is followed to the end.
func ExampleClient_SubmitFolder() {
	c, ctx, stop := connectWithAgent()
	defer stop()
	folder, err := os.MkdirTemp("", "src")
	check(err)
	defer os.RemoveAll(folder)
	check(os.WriteFile(filepath.Join(folder, "train.sh"), []byte("echo loss 0.25"), 0o600))

	job, err := c.SubmitFolder(ctx, &pb.JobSpec{Command: "sh train.sh", Resources: &pb.JobResources{InstanceCount: 1}},
		folder)
	check(err)
	id := job.GetSpec().GetId()
	check(c.JobLogs(ctx, id, client.LogOptions{Ranks: []int{0}, Follow: true}, func(piece client.LogPiece) error {
		_, err := os.Stdout.Write(piece.Data)
		return err
	}))
	job, err = c.WaitJob(ctx, id)
	check(err)
	fmt.Println(job.GetStatus().GetState().Word())
	// Output:
	// loss 0.25
	// succeeded
}
