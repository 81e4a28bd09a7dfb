package tcpstore

import (
	"bytes"
	"context"
	"fmt"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

// atomicSetBytes is how much of a MULTI_SET's keys and values go into one
// transaction. The rest of a request's limit is room for their encoding.
const atomicSetBytes = request.MaxBytes - 4<<20

// reservedKeys is the prefix of the server's own keys in a namespace. They sort after all of PyTorch's keys, which are
// "init/" or begin with "/".
const reservedKeys = "~muster/"

// unansweredWrites translates a write that has no reply.
func unansweredWrites(cmd *command) []*pb.Request {
	switch cmd.op {
	case opAppend:
		return []*pb.Request{ops.Batch(ops.Append(cmd.keys[0], cmd.values[0]))}
	case opQueuePush:
		return []*pb.Request{ops.Batch(ops.Push(cmd.keys[0], cmd.values[0]))}
	}
	var parts []*pb.Request
	room := 0
	for i, key := range cmd.keys {
		size := len(key) + len(cmd.values[i])
		if i == 0 || size > room {
			parts = append(parts, ops.Batch())
			room = atomicSetBytes
		}
		room -= size
		last := parts[len(parts)-1].GetTxn()
		last.Success = append(last.Success, ops.Put(key, cmd.values[i], 0))
	}
	return parts
}

// answer runs a command that has a reply and does not park.
func (c *conn) answer(cmd *command) (reply, error) {
	switch cmd.op {
	case opPing:
		return reply{head: cmd.word}, c.flush(c.server.serving, c.lastWrite)
	case opGet, opMultiGet:
		return c.get(cmd.keys)
	case opCheck:
		return c.check(cmd.keys)
	case opCompareSet:
		return c.compareSet(cmd)
	case opAdd:
		resp, err := c.write(cmd, add(cmd.keys[0], cmd.number))
		return numberReply(ops.First(resp).GetSum()), err
	case opDeleteKey:
		resp, err := c.write(cmd, ops.Batch(ops.Delete(cmd.keys[0])))
		if err == nil {
			c.server.signals.deleted(cmd.keys[0], resp.GetRevision())
		}
		return numberReply(ops.First(resp).GetCount()), err
	case opQueueLen:
		resp, err := c.read(ops.Batch(ops.QueueLength(cmd.keys[0])))
		return numberReply(ops.First(resp).GetCount()), err
	case opGetNumKeys:
		resp, err := c.read(ops.Batch(ops.Range(&pb.RangeOp{End: []byte(reservedKeys), CountOnly: true})))
		return numberReply(ops.First(resp).GetCount()), err
	case opListKeys:
		resp, err := c.read(ops.Batch(ops.Range(&pb.RangeOp{End: []byte(reservedKeys), KeysOnly: true})))
		keys := lists.Map(ops.First(resp).GetKvs(), (*pb.KeyValue).GetKey)
		return numberReply(int64(len(keys)), keys...), err
	default:
		panic(fmt.Sprintf("tcpstore: %v has no answer", cmd))
	}
}

// read runs req once the connection's earlier writes have committed. It must be linearizable: if a GET saw older state
// than the WAIT before it, the client would take the empty reply as the value.
func (c *conn) read(req *pb.Request) (*pb.Response, error) {
	if err := c.flush(c.server.serving, c.lastWrite); err != nil {
		return nil, err
	}
	return c.server.Store.Do(c.server.serving, req)
}

// get fetches each key once, so that repeating one cannot multiply its value.
func (c *conn) get(keys [][]byte) (reply, error) {
	txn := &pb.Txn{}
	position := map[string]int{}
	for _, key := range keys {
		if _, seen := position[string(key)]; !seen {
			position[string(key)] = len(txn.Success)
			txn.Success = append(txn.Success, ops.Get(key))
		}
	}
	resp, err := c.read(ops.Txn(txn))
	if err != nil {
		return reply{}, err
	}
	values := make([][]byte, len(keys))
	for i, key := range keys {
		values[i] = ops.Found(resp.GetTxn().GetResults()[position[string(key)]]).GetValue()
	}
	return stringsReply(values...), nil
}

func (c *conn) check(keys [][]byte) (reply, error) {
	txn := &pb.Txn{}
	present := &pb.Compare_Present{Present: true}
	for _, key := range keys {
		txn.Compares = append(txn.Compares, &pb.Compare{Key: key, Target: present})
	}
	resp, err := c.read(ops.Txn(txn))
	if !resp.GetTxn().GetSucceeded() {
		return replyNotReady, err
	}
	return replyReady, err
}

// compareSet compares the value locally, and then swaps if the revision is unchanged. torchrun's agents all race to
// replace one large value. This way the losers write nothing to the log, and the winner writes only the new value.
func (c *conn) compareSet(cmd *command) (reply, error) {
	key, expected, desired := cmd.keys[0], cmd.values[0], cmd.values[1]
	for {
		resp, err := c.read(ops.Batch(ops.Get(key)))
		current := ops.Found(ops.First(resp))
		switch {
		case err != nil:
			return reply{}, err
		case current == nil && len(expected) > 0:
			return stringsReply(expected), nil // as PyTorch's server does
		case !bytes.Equal(current.GetValue(), expected):
			return stringsReply(current.GetValue()), nil
		}
		resp, err = c.write(cmd, ops.Txn(&pb.Txn{
			Compares: []*pb.Compare{{Key: key, Target: &pb.Compare_ModRevision{ModRevision: current.GetModRevision()}}},
			Success:  []*pb.Op{ops.Put(key, desired, 0)},
		}))
		if err != nil || resp.GetTxn().GetSucceeded() {
			return stringsReply(desired), err
		}
	}
}

func (c *conn) wait(cmd *command) {
	c.park(cmd, func(ctx context.Context) error {
		if len(cmd.keys) == 0 {
			return nil
		}
		wait := ops.Wait(&pb.Wait{Keys: cmd.keys, Queues: true, Waiter: c.waiter})
		for {
			resp, err := c.server.Store.Do(ctx, wait)
			if err != nil || len(cmd.keys) > 1 || !resp.GetWait().GetSawQueue() {
				return err
			}
			// This may be the first half of a blocking pop.
			if claimed, err := c.claimForWaiter(ctx, cmd.keys[0]); claimed || err != nil {
				return err
			}
		}
	})
}

func add(key []byte, delta int64) *pb.Request {
	return ops.Batch(ops.Add(key, delta, pb.AddOp_ENCODING_LEADING_DECIMAL))
}
