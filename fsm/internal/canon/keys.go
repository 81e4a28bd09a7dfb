package canon

import logpb "github.com/muster/muster/proto/muster/log/v1"

// record is equivalent to message. There can be millions of keys and changes, so it writes those without reflection.
func (f *form) record(record *logpb.Record) {
	switch r := record.GetRecord().(type) {
	case *logpb.Record_Key:
		f.version(4, r.Key)
		f.number(0)
	case *logpb.Record_Change:
		f.change(5, r.Change)
		f.number(0)
	default:
		f.message(record.ProtoReflect())
	}
}

func (f *form) version(field uint64, v *logpb.Version) {
	f.number(field)
	f.bytesField(1, v.GetKey())
	f.bytesField(2, v.GetValue())
	f.numberField(3, v.GetCreateRevision())
	f.numberField(4, v.GetModRevision())
	f.numberField(5, v.GetVersion())
	f.numberField(6, v.GetLease())
	f.number(0)
}

func (f *form) change(field uint64, c *logpb.Change) {
	f.number(field)
	f.numberField(1, c.GetRevision())
	f.bytesField(2, c.GetKey())
	if c.GetBefore() != nil {
		f.version(3, c.GetBefore())
	}
	if c.AppendedAt != nil {
		f.number(4)
		f.number(uint64(c.GetAppendedAt()))
	}
	f.number(0)
}

func (f *form) bytesField(field uint64, data []byte) {
	if len(data) > 0 {
		f.number(field)
		f.bytes(data)
	}
}

func (f *form) numberField(field uint64, n int64) {
	if n != 0 {
		f.number(field)
		f.number(uint64(n))
	}
}
