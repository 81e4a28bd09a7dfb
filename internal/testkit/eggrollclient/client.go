// Package eggrollclient sends the requests that Eggroll's Python client
// sends, for tests and fault workloads. Like that client it has one address and
// never retries.
package eggrollclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	eggrollpb "github.com/muster/muster/proto/eggroll"
)

// ErrTimeout is the error of a Get whose key did not come in time.
var ErrTimeout = errors.New("the get timed out")

// Store is the map that Prefix names on the server at the far end of Conn.
type Store struct {
	Conn   grpc.ClientConnInterface
	Prefix string
}

// Set overwrites a key.
func (s Store) Set(ctx context.Context, key string, value []byte) error {
	return s.call(ctx, "set", &eggrollpb.StoreSetRequest{Prefix: s.Prefix, Key: []byte(key), Value: value},
		&eggrollpb.StoreSetResponse{})
}

// Get waits for a key and returns its value.
func (s Store) Get(ctx context.Context, key string, timeout time.Duration) ([]byte, error) {
	resp := &eggrollpb.StoreGetResponse{}
	err := s.call(ctx, "get",
		&eggrollpb.StoreGetRequest{Prefix: s.Prefix, Key: []byte(key), Timeout: durationpb.New(timeout)}, resp)
	if resp.GetIsTimeout() {
		return nil, ErrTimeout
	}
	return resp.GetValue(), err
}

// Add returns the sum.
func (s Store) Add(ctx context.Context, key string, amount int64) (int64, error) {
	resp := &eggrollpb.StoreAddResponse{}
	err := s.call(ctx, "add", &eggrollpb.StoreAddRequest{Prefix: s.Prefix, Key: []byte(key), Amount: amount}, resp)
	return resp.GetAmount(), err
}

// Destroy drops the map and reports whether it existed.
func (s Store) Destroy(ctx context.Context) (bool, error) {
	resp := &eggrollpb.StoreDestroyResponse{}
	err := s.call(ctx, "destroy", &eggrollpb.StoreDestroyRequest{Prefix: s.Prefix}, resp)
	return resp.GetSuccess(), err
}

func (s Store) call(ctx context.Context, operation string, req, resp proto.Message) error {
	return Call(ctx, s.Conn, "job/rendezvous/"+operation, req, resp)
}

// Call sends any command, by its URI below v1/cluster-manager/.
func Call(ctx context.Context, conn grpc.ClientConnInterface, uri string, req, resp proto.Message) error {
	arg, err := proto.Marshal(req)
	if err != nil {
		return err
	}
	id := time.Now().Format("20060102.150405.000000")
	reply, err := eggrollpb.NewCommandServiceClient(conn).Call(ctx, &eggrollpb.CommandRequest{
		Id: id, Uri: "v1/cluster-manager/" + uri, Args: [][]byte{arg},
	})
	if err != nil {
		return err
	}
	if reply.GetId() != id || len(reply.GetResults()) != 1 {
		return fmt.Errorf("request %s was answered with id %q and %d results",
			id, reply.GetId(), len(reply.GetResults()))
	}
	return proto.Unmarshal(reply.GetResults()[0], resp)
}
