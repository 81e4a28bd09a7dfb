package fsm

import (
	"errors"
	"fmt"

	"github.com/muster/muster/internal/pb/logpb"
)

// entryFormat is an entry's first byte. It must rise whenever an entry gains
// anything that an older Apply would treat differently.
const entryFormat = 1

// EncodeEntry returns what Apply takes.
func EncodeEntry(entry *logpb.Entry) ([]byte, error) {
	data := make([]byte, 1+entry.SizeVT())
	data[0] = entryFormat
	_, err := entry.MarshalToSizedBufferVT(data)
	return data, err
}

func (m *Machine) decodeEntry(data []byte) (*logpb.Entry, []*logpb.Batch, error) {
	if len(data) == 0 {
		return nil, nil, errors.New("it is empty")
	}
	if data[0] != entryFormat {
		return nil, nil, fmt.Errorf("it has format %d and this version of muster reads format %d; run a newer one", data[0], entryFormat)
	}
	return m.decoder.Decode(data[1:])
}
