package testbed

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/muster/muster/transport/greeting"
)

// errUnsignedRequest marks the HTTP requests in which etcd does not name the
// sender: probes, version checks and forwarded lease renewals. No fault cuts them.
var errUnsignedRequest = errors.New("the request does not name its sender")

// readDialer returns the id of the member that opened a peer connection. muster
// gives it in its greeting, and etcd in a header.
func readDialer(conn io.Reader) (uint64, error) {
	var start bytes.Buffer
	if hello, err := greeting.Read(io.TeeReader(conn, &start)); err == nil {
		return hello.From, nil
	}
	request, err := http.ReadRequest(bufio.NewReader(io.MultiReader(&start,
		io.LimitReader(conn, http.DefaultMaxHeaderBytes))))
	if err != nil {
		return anyone, err
	}
	sender := request.Header.Get("X-Server-From")
	if sender == "" {
		return anyone, errUnsignedRequest
	}
	return strconv.ParseUint(sender, 16, 64)
}
