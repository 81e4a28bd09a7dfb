package driver

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/tools/testbed/torchclient"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// Namespace is what a TCPStore proxy must be given.
	Namespace = "chaos"
	// Root begins every key that all three protocols can name. PyTorch puts a
	// slash of its own before a key, hence the two.
	Root = Namespace + "//"

	maxIdleConns = 32
)

// TorchStore speaks TCPStore to a proxy, with one connection for each call in flight. Its responses are terse (see
// check.Operation), and it has no watches.
type TorchStore struct {
	dial Dial
	addr string
	idle chan *torchclient.Client
}

// DialTCPStore returns a store on the given host:port, without waiting for it.
func DialTCPStore(dial Dial, addr string) *TorchStore {
	return &TorchStore{dial: dial, addr: addr, idle: make(chan *torchclient.Client, maxIdleConns)}
}

func (s *TorchStore) Close() (err error) {
	for {
		select {
		case conn := <-s.idle:
			err = errors.Join(err, conn.Close())
		default:
			return err
		}
	}
}

// OpenWatch must not be called.
func (*TorchStore) OpenWatch(context.Context, *pb.WatchRequest) backend.WatchStream {
	panic("TCPStore has no watches")
}

// Do runs a request below Root that maps to one TCPStore call. TCPStore cannot cancel a call, so the connection is
// closed when ctx ends.
func (s *TorchStore) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	conn, err := s.connection(ctx)
	if err != nil {
		return nil, notSent(err)
	}
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	response, err := torchCall{conn, strings.TrimPrefix(string(keyrange.ScopeOf(req.GetPrefix())), Root)}.do(req)
	switch abandoned := !keep(); {
	case err == nil && !abandoned:
		s.release(conn)
	case err != nil && abandoned:
		return nil, unanswered(ctx.Err())
	case err != nil:
		// This would crash PyTorch, so report an error that the model never produces.
		_ = conn.Close()
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "the proxy broke the connection: %v", err)
	}
	return response, nil
}

func (s *TorchStore) connection(ctx context.Context) (*torchclient.Client, error) {
	select {
	case conn := <-s.idle:
		return conn, nil
	default:
	}
	socket, err := s.dial(ctx, "tcp", s.addr)
	if err != nil {
		return nil, err
	}
	return torchclient.Greet(ctx, socket)
}

func (s *TorchStore) release(conn *torchclient.Client) {
	select {
	case s.idle <- conn:
	default:
		_ = conn.Close()
	}
}

// torchCall is a connection in use for the keys that begin with scope.
type torchCall struct {
	*torchclient.Client
	scope string
}

func (c torchCall) name(key []byte) string { return c.scope + string(key) }

func (c torchCall) do(req *pb.Request) (*pb.Response, error) {
	if wait := req.GetWait(); wait != nil {
		return &pb.Response{}, c.Wait(lists.Map(wait.GetKeys(), c.name)...)
	}
	if arrival := req.GetRendezvousCommand().GetArrive(); arrival != nil {
		open := &pb.Barrier{Size: arrival.GetSize(), Arrived: arrival.GetSize()}
		return &pb.Response{Rendezvous: &pb.RendezvousResult{Barrier: open}},
			c.Barrier(c.name([]byte(arrival.GetName())), int64(arrival.GetSize()))
	}
	result, err := c.txn(req.GetTxn())
	return &pb.Response{Txn: result}, err
}

func (c torchCall) txn(txn *pb.Txn) (*pb.TxnResult, error) {
	steps := txn.GetSuccess()
	switch {
	case len(txn.GetCompares()) > 0:
		return c.compareSet(txn.GetCompares()[0], steps[0].GetPut().GetValue())
	case len(steps) > 1:
		keys := lists.Map(steps, func(op *pb.Op) string { return c.name(op.GetPut().GetKey()) })
		values := lists.Map(steps, func(op *pb.Op) []byte { return op.GetPut().GetValue() })
		results := lists.Map(steps, func(*pb.Op) *pb.OpResult { return &pb.OpResult{} })
		return &pb.TxnResult{Succeeded: true, Results: results}, c.confirm(c.MultiSet(keys, values))
	default:
		result, err := c.op(steps[0])
		return &pb.TxnResult{Succeeded: true, Results: []*pb.OpResult{result}}, err
	}
}

// compareSet implements a transaction that puts if the compare holds, and otherwise gets.
func (c torchCall) compareSet(compare *pb.Compare, desired []byte) (*pb.TxnResult, error) {
	stored, err := c.CompareSet(c.name(compare.GetKey()), compare.GetValue(), desired)
	swapped := bytes.Equal(stored, desired)
	// A missing key echoes what was expected.
	if swapped || bytes.Equal(stored, compare.GetValue()) {
		stored = nil
	}
	return &pb.TxnResult{Succeeded: swapped, Results: []*pb.OpResult{{Kvs: found(compare.GetKey(), stored)}}}, err
}

func (c torchCall) op(op *pb.Op) (result *pb.OpResult, err error) {
	result = &pb.OpResult{}
	switch op := op.GetOp().(type) {
	case *pb.Op_Range:
		var value []byte
		value, err = c.Peek(c.name(op.Range.GetKey()))
		result.Kvs = found(op.Range.GetKey(), value)
	case *pb.Op_Put:
		err = c.confirm(c.Set(c.name(op.Put.GetKey()), op.Put.GetValue()))
	case *pb.Op_Append:
		err = c.confirm(c.Append(c.name(op.Append.GetKey()), op.Append.GetValue()))
	case *pb.Op_Add:
		result.Sum, err = c.Add(c.name(op.Add.GetKey()), op.Add.GetDelta())
	case *pb.Op_Delete:
		var existed bool
		if existed, err = c.Delete(c.name(op.Delete.GetKey())); existed {
			result.Count = 1
		}
	case *pb.Op_Push:
		err = c.confirm(c.QueuePush(c.name(op.Push.GetKey()), op.Push.GetItem()))
	case *pb.Op_Pop:
		if result.Item, err = c.QueuePop(c.name(op.Pop.GetKey())); errors.Is(err, torchclient.ErrQueueEmpty) {
			err = nil
		}
	case *pb.Op_QueueLength:
		result.Count, err = c.QueueLen(c.name(op.QueueLength.GetKey()))
	default:
		panic(fmt.Sprintf("TCPStore has no operation %T", op))
	}
	return result, err
}

// confirm waits for a write that has no reply.
func (c torchCall) confirm(sent error) error {
	if sent != nil {
		return sent
	}
	return c.Ping()
}

// found treats an empty value as a missing key, as TCPStore does.
func found(key, value []byte) []*pb.KeyValue {
	if len(value) == 0 {
		return nil
	}
	return []*pb.KeyValue{{Key: key, Value: value}}
}
