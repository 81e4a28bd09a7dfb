package storage

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

// A helper is "muster-sync serve". It reads a greeting from its standard input,
// and lives until that closes. Calls are HTTP/2 on the socket that is its file 3,
// so that a stream that is cut short cannot be taken for a whole one.
const (
	helperName = "muster-sync"
	// helperProtocol must rise with any change to the greeting, the block in it, or the calls.
	helperProtocol = 2
	// ServeCommand is the helper's one argument.
	ServeCommand = "serve"
	// helperExitTimeout is how long a helper has to remove its drafts.
	helperExitTimeout = 5 * time.Second
	errorTrailer      = "Muster-Error"
	copyBytes         = 256 << 10
)

// greeting carries the environment, because a job could read the helper's initial environment before the helper has
// hidden itself.
type greeting struct {
	Protocol int
	Config   Config
	Environ  []string
}

func onlyHTTP2() *http.Protocols {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	return &protocols
}

type helper struct {
	cmd   *exec.Cmd
	stdin io.Closer
	conn  *http.ClientConn
}

func findHelper() (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), helperName)); err == nil {
			return path, nil
		}
	}
	return exec.LookPath(helperName)
}

func startHelper(ctx context.Context, cfg Config) (Store, error) {
	program, err := findHelper()
	if err != nil {
		return nil, fmt.Errorf("storage of type %s needs the program %s, beside muster or on PATH",
			cfg.Block.GetType(), helperName)
	}
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	// Not a pipe, which a job could open through /proc before the helper has hidden itself.
	stdin, theirStdin, err := socketPair()
	if err != nil {
		_ = theirs.Close()
		return nil, err
	}
	h := &helper{cmd: exec.Command(program, ServeCommand), stdin: stdin}
	// In its own process group, the helper survives the Ctrl-C that starts an agent's last copies.
	h.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	// Amazon's SDK reads HOME before main begins.
	h.cmd.Env, h.cmd.ExtraFiles = []string{"HOME=" + os.Getenv("HOME")}, []*os.File{theirs}
	h.cmd.Stdin = theirStdin
	err = h.cmd.Start()
	if _, _ = theirs.Close(), theirStdin.Close(); err != nil {
		_ = stdin.Close()
		return nil, err
	}
	transport := &http.Transport{
		Protocols: onlyHTTP2(), DialContext: func(context.Context, string, string) (net.Conn, error) {
			return net.FileConn(ours)
		},
	}
	if err = json.NewEncoder(stdin).Encode(greeting{helperProtocol, cfg, os.Environ()}); err == nil {
		h.conn, err = transport.NewClientConn(ctx, "http", helperName+":80")
	}
	if err != nil {
		return nil, fmt.Errorf("%s did not start: %w", program, cmp.Or(h.Close(), err))
	}
	return h, nil
}

func socketPair() (a, b *os.File, _ error) {
	// No job that starts meanwhile may inherit them.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, err
	}
	syscall.CloseOnExec(fds[0])
	syscall.CloseOnExec(fds[1])
	return os.NewFile(uintptr(fds[0]), helperName), os.NewFile(uintptr(fds[1]), helperName), nil
}

func (h *helper) Close() error {
	if h.conn != nil {
		_ = h.conn.Close() // nothing is waiting on it
	}
	_ = h.stdin.Close()
	defer time.AfterFunc(helperExitTimeout, func() { _ = h.cmd.Process.Kill() }).Stop()
	return h.cmd.Wait()
}

func (h *helper) call(ctx context.Context, verb string, query url.Values, from io.Reader, to io.Writer) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+helperName+"/"+verb+"?"+query.Encode(), from)
	if err != nil {
		return err
	}
	resp, err := h.conn.RoundTrip(req)
	if err != nil {
		return fmt.Errorf("%s: %w", helperName, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s is not of this version: it answers %s", helperName, resp.Status)
	}
	if _, err := io.CopyBuffer(to, resp.Body, make([]byte, copyBytes)); err != nil {
		return err
	}
	if failure := resp.Trailer.Get(errorTrailer); failure != "" {
		text, _ := url.QueryUnescape(failure)
		return errors.New(text)
	}
	return nil
}

func (h *helper) Put(ctx context.Context, key string, size int64, from io.Reader) error {
	permissions, err := json.Marshal(PermissionsOf(ctx))
	if err != nil {
		return err
	}
	query := url.Values{"key": {key}, "size": {strconv.FormatInt(size, 10)}, "permissions": {string(permissions)}}
	// With no declared length, the upload succeeds only if the reader reaches io.EOF.
	return h.call(ctx, "put", query, io.NopCloser(from), io.Discard)
}

func (h *helper) Get(ctx context.Context, key string, to io.Writer) error {
	return h.call(ctx, "get", url.Values{"key": {key}}, nil, to)
}

func (h *helper) List(ctx context.Context, folder string) (found []Object, _ error) {
	var answer bytes.Buffer
	if err := h.call(ctx, "list", url.Values{"key": {folder}}, nil, &answer); err != nil {
		return nil, err
	}
	err := json.Unmarshal(answer.Bytes(), &found)
	return found, err
}
