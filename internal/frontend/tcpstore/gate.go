package tcpstore

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Gate says which other hosts may use a server. PyTorch's client has no login, so it goes by address.
type Gate = interface {
	// Admit returns why a client at that address is refused, or nil. It may block.
	Admit(ctx context.Context, peer netip.Addr) error
	// Introduce is told that the holder of a token dials from that address.
	Introduce(ctx context.Context, peer netip.Addr, token string) error
}

// An introduction is a connection whose first command is a GET of introductionKey and a
// token. PyTorch never begins with a GET, and a server without a gate finds no such key.
const (
	introductionKey = reservedKeys + "introduce/"
	// maxIntroductionBytes bounds what is read from a client before it is admitted.
	maxIntroductionBytes = 128
)

// Introduce tells the server at address that this host holds token, and returns the address that
// the server saw, which a NAT may have changed. That is invalid if the server has no gate.
func Introduce(ctx context.Context, address, token string) (seen netip.Addr, err error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return seen, err
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()

	key := introductionKey + token
	message := binary.LittleEndian.AppendUint64(append([]byte(greeting), byte(opGet)), uint64(len(key)))
	if _, err := socket.Write(append(message, key...)); err != nil {
		return seen, err
	}
	d := decoder{in: bufio.NewReader(socket), command: &command{}}
	answer := d.appendString(nil, "an address's size in bytes", maxIntroductionBytes)
	if d.err != nil {
		return seen, d.err
	}
	err = seen.UnmarshalText(answer[0])
	return seen, err
}

// passGate returns nil if the client may go on to send commands.
func (c *conn) passGate(in *bufio.Reader) error {
	s := c.server
	if s.Gate == nil {
		return nil
	}
	peer := addressOf(c.socket.RemoteAddr())
	own := peer.IsLoopback() || peer == addressOf(c.socket.LocalAddr())
	if token, ok := readIntroduction(in); ok {
		if err := s.Gate.Introduce(s.serving, peer, token); err != nil {
			return fmt.Errorf("its introduction is refused: %w", err)
		}
		return errors.Join(stringsReply([]byte(peer.String())).writeTo(c.socket), io.EOF)
	}
	if own {
		return nil
	}
	if err := s.Gate.Admit(s.serving, peer); err != nil {
		return fmt.Errorf("it is refused: %w", err)
	}
	return nil
}

func addressOf(endpoint net.Addr) netip.Addr {
	tcp, _ := endpoint.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap().WithZone("")
}

// readIntroduction consumes nothing unless it finds one. A failure to read shows at the next read.
func readIntroduction(in *bufio.Reader) (token string, ok bool) {
	const headBytes = 1 + 8 // the opcode and the key's length
	if op, _ := in.Peek(1); !slices.Equal(op, []byte{byte(opGet)}) {
		return "", false
	}
	head, err := in.Peek(headBytes)
	if err != nil || binary.LittleEndian.Uint64(head[1:]) > maxIntroductionBytes {
		return "", false
	}
	whole, err := in.Peek(headBytes + int(binary.LittleEndian.Uint64(head[1:])))
	if err != nil {
		return "", false
	}
	if token, ok = strings.CutPrefix(string(whole[headBytes:]), introductionKey); ok {
		_, _ = in.Discard(len(whole)) // it is buffered
	}
	return token, ok
}
