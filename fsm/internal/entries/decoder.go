// Package entries decodes log entries with few allocations. Every member decodes every write, and most writes are a
// transaction of one op, which costs the generated code a dozen allocations. This package decodes those into reused
// messages.
package entries

import (
	"google.golang.org/protobuf/encoding/protowire"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The numbers of the protobuf fields on the path from an entry down to a put's value.
const (
	entryBatches  = 2
	batchCommands = 3
	commandCall   = 2
	callRequest   = 3
	requestTxn    = 5
	txnSuccess    = 2
	opPut         = 2
	putValue      = 2
)

// maxReused limits how many commands' messages a Decoder keeps for reuse.
const maxReused = 2048

type Decoder struct {
	reused []*oneOp
	inUse  int
}

// Decode gives the same result as the generated code, but returns the batches separately from the entry. A command that
// holds a transaction may alias data and is valid only until Release, though its fence and strings may be kept.
func (d *Decoder) Decode(data []byte) (*logpb.Entry, []*logpb.Batch, error) {
	entry := &logpb.Entry{}
	var batches []*logpb.Batch
	err := split(data, entry, entryBatches, func(data []byte) error {
		batch := &logpb.Batch{}
		batches = append(batches, batch)
		return split(data, batch, batchCommands, func(data []byte) error {
			command, err := d.command(data)
			batch.Commands = append(batch.Commands, command)
			return err
		})
	})
	return entry, batches, err
}

// Release makes the messages that Decode returned available for reuse.
func (d *Decoder) Release() {
	for _, o := range d.reused[:d.inUse] {
		*o = oneOp{}
	}
	d.inUse = 0
}

func (d *Decoder) command(data []byte) (*logpb.Command, error) {
	if d.inUse < maxReused {
		if d.inUse == len(d.reused) {
			d.reused = append(d.reused, &oneOp{})
		}
		o := d.reused[d.inUse]
		if o.decode(data) {
			d.inUse++
			return &o.command, nil
		}
		*o = oneOp{}
	}
	command := &logpb.Command{}
	return command, command.UnmarshalVT(data)
}

// oneOp holds, in one allocation, all the messages of a command whose transaction has one op.
type oneOp struct {
	command  logpb.Command
	callBody logpb.Command_Call
	call     pb.Call
	session  pb.Token
	request  pb.Request
	txnBody  pb.Request_Txn
	txn      pb.Txn
	ops      [1]*pb.Op
	op       pb.Op
	putBody  pb.Op_Put
	put      pb.PutOp
	// The generated code appends a short prefix and key to these.
	prefix, key [64]byte
}

// decode reports whether data is a command with one op, and if so decodes it. o must be zero.
func (o *oneOp) decode(data []byte) bool {
	o.call.Session, o.request.Prefix, o.put.Key = &o.session, o.prefix[:0], o.key[:0]
	call := onlyField(data, &o.command, commandCall)
	request := onlyField(call, &o.call, callRequest)
	op := onlyField(onlyField(request, &o.request, requestTxn), &o.txn, txnSuccess)
	// If a oneof has a second body, the later one wins. Leave that case to the generated code.
	if op == nil || o.command.Body != nil || o.request.Body != nil || o.session.Serial == 0 {
		return false
	}
	o.command.Body, o.callBody.Call, o.call.Request = &o.callBody, &o.call, &o.request
	o.request.Body, o.txnBody.Txn = &o.txnBody, &o.txn
	o.txn.Success, o.ops[0] = o.ops[:], &o.op

	if o.put.Value = onlyField(onlyField(op, &o.op, opPut), &o.put, putValue); o.put.Value != nil && o.op.Op == nil {
		o.op.Op, o.putBody.Put = &o.putBody, &o.put
		return true
	}
	o.op = pb.Op{}
	return o.op.UnmarshalVT(op) == nil
}

type message interface{ UnmarshalVT([]byte) error }

// split decodes data into m, but passes the contents of the numbered field to take.
func split(data []byte, m message, number protowire.Number, take func([]byte) error) error {
	for {
		before, contents, after := cut(data, number)
		if err := m.UnmarshalVT(before); err != nil || contents == nil {
			return err
		}
		if err := take(contents); err != nil {
			return err
		}
		data = after
	}
}

// onlyField returns the contents of the numbered field, and decodes the other fields into m. It returns nil unless the
// field occurs exactly once and the data is well formed.
func onlyField(data []byte, m message, number protowire.Number) []byte {
	before, contents, after := cut(data, number)
	if _, again, _ := cut(after, number); contents == nil || again != nil || m.UnmarshalVT(before) != nil ||
		m.UnmarshalVT(after) != nil {
		return nil
	}
	return contents
}

// cut splits data around the first length-delimited field with the given number. If there is none, or malformed data
// comes first, before is all of data and contents is nil.
func cut(data []byte, number protowire.Number) (before, contents, after []byte) {
	for rest := data; len(rest) > 0; {
		found, kind, tagBytes := protowire.ConsumeTag(rest)
		if tagBytes < 0 {
			break
		}
		size := protowire.ConsumeFieldValue(found, kind, rest[tagBytes:])
		if size < 0 {
			break
		}
		if found == number && kind == protowire.BytesType {
			contents, _ = protowire.ConsumeBytes(rest[tagBytes:])
			return data[:len(data)-len(rest)], contents, rest[tagBytes+size:]
		}
		rest = rest[tagBytes+size:]
	}
	return data, nil, nil
}
