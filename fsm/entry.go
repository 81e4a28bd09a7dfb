package fsm

import (
	"errors"
	"fmt"

	"github.com/muster/muster/fsm/internal/schema"
	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// EncodeEntry encodes an entry for Apply. The first byte is the entry's format, which is the cluster version that it
// was written for. The first entry of a higher format raises the cluster version.
func EncodeEntry(version uint32, entry *logpb.Entry) ([]byte, error) {
	data := make([]byte, 1+entry.SizeVT())
	data[0] = byte(version)
	_, err := entry.MarshalToSizedBufferVT(data)
	return data, err
}

func (m *Machine) decodeEntry(data []byte) (*logpb.Entry, []*logpb.Batch, error) {
	if len(data) == 0 {
		return nil, nil, errors.New("it is empty")
	}
	if data[0] < 1 || data[0] > MaxVersion {
		return nil, nil, fmt.Errorf("it has format %d and this version of muster reads formats 1 to %d; upgrade muster",
			data[0], MaxVersion)
	}
	if err := schema.CheckEntry(uint32(data[0]), data[1:]); err != nil {
		return nil, nil, fmt.Errorf("%w; upgrade muster", err)
	}
	return m.decoder.Decode(data[1:])
}
