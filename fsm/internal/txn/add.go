package txn

import (
	"bytes"
	"encoding/binary"
	"strconv"

	pb "github.com/muster/muster/proto/muster/v1"
)

func (e *evaluation) add(op *pb.AddOp, result *pb.OpResult) *pb.Error {
	key := e.scope.Key(op.GetKey())
	var number, lease int64
	if current := e.view.Get(key); current != nil {
		var ok bool
		if number, ok = decode(current.Value(), op.GetEncoding()); !ok {
			return pb.Errorf(pb.Code_CODE_NOT_A_NUMBER, "cannot add to key %.100q: its value %.40q is not %s",
				op.GetKey(), current.Value(), describe(op.GetEncoding()))
		}
		lease = current.Lease()
	}
	sum := number + op.GetDelta()
	if wrapped := (sum < number) != (op.GetDelta() < 0); wrapped && op.GetEncoding() == pb.AddOp_ENCODING_DECIMAL {
		return pb.Errorf(pb.Code_CODE_NOT_A_NUMBER,
			"cannot add %d to key %.100q, which holds %d: the sum does not fit in 64 bits",
			op.GetDelta(), op.GetKey(), number)
	}
	e.store.Put(key, encode(sum, op.GetEncoding()), lease)
	result.Sum = sum
	return nil
}

func decode(value []byte, encoding pb.AddOp_Encoding) (int64, bool) {
	switch encoding {
	case pb.AddOp_ENCODING_BIG_ENDIAN:
		if len(value) != 8 {
			return 0, false
		}
		return int64(binary.BigEndian.Uint64(value)), true
	case pb.AddOp_ENCODING_LEADING_DECIMAL:
		return LeadingDecimal(value)
	default:
		number, err := strconv.ParseInt(string(value), 10, 64)
		return number, err == nil
	}
}

func encode(number int64, encoding pb.AddOp_Encoding) []byte {
	if encoding == pb.AddOp_ENCODING_BIG_ENDIAN {
		return binary.BigEndian.AppendUint64(nil, uint64(number))
	}
	return strconv.AppendInt(nil, number, 10)
}

func describe(encoding pb.AddOp_Encoding) string {
	if encoding == pb.AddOp_ENCODING_BIG_ENDIAN {
		return "8 bytes long"
	}
	return "a 64-bit decimal integer"
}

// LeadingDecimal reads the integer that text starts with, as C's strtoll does.
func LeadingDecimal(text []byte) (int64, bool) {
	text = bytes.TrimLeft(text, " \t\n\v\f\r")
	end := 0
	if len(text) > 0 && (text[0] == '+' || text[0] == '-') {
		end++
	}
	for end < len(text) && '0' <= text[end] && text[end] <= '9' {
		end++
	}
	number, err := strconv.ParseInt(string(text[:end]), 10, 64)
	return number, err == nil
}
