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

// Gate decides which other hosts may use a server. It goes by address, because PyTorch's client cannot log in.
type Gate = interface {
	// Admit returns an error if a client at that address is not allowed. It may block.
	Admit(ctx context.Context, peer netip.Addr) error
	// Introduce is called when a client at that address presents a token.
	Introduce(ctx context.Context, peer netip.Addr, token string) error
}

// An introduction is a connection whose first command is a GET of introductionKey followed by a token. PyTorch never
// begins with a GET, and a server without a gate simply finds no such key.
const (
	introductionKey = reservedKeys + "introduce/"
	// maxIntroductionBytes bounds what is read from a client before it is admitted.
	maxIntroductionBytes = 128
)

// Introduce presents token to the server at address. It returns this host's address as the server saw it, which a NAT
// may have changed. The returned address is invalid if the server has no gate.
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

// readIntroduction consumes input only if it is an introduction. It leaves read errors for the next read to report.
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
