package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/util/wake"
)

const (
	maxRefusalBytes = 64 << 10
	maxAnswerBytes  = 512 << 20
)

// webHDFS speaks Hadoop's REST API, with simple authentication.
type webHDFS struct {
	nameNodes []string
	// active is the index of the name node to try first.
	active     atomic.Uint32
	root, user string
	client     *http.Client
	// folders caches the permission limit that has been applied to each folder.
	folders sync.Map
}

func openHDFS(cfg storage.Config) *webHDFS {
	return &webHDFS{
		nameNodes: strings.Split(cfg.Block.GetHdfsUrl(), ";"), root: "/" + cfg.Prefix(),
		user: cmp.Or(cfg.Block.GetUser(), os.Getenv("HADOOP_USER_NAME"), os.Getenv("USER")),
		client: &http.Client{CheckRedirect: func(req *http.Request, via []*http.Request) error {
			// Put follows its own redirect, to send the data only to the data node.
			if req.Method != http.MethodGet || len(via) > 3 {
				return http.ErrUseLastResponse
			}
			return nil
		}},
	}
}

// remoteException is a Hadoop error, identified by its Java class.
type remoteException struct{ Exception, Message string }

func (e *remoteException) Error() string {
	message, _, _ := strings.Cut(e.Message, "\n") // a stack trace may follow
	return fmt.Sprintf("the server answers %s: %s", e.Exception, message)
}

// statusError is an HTTP error that did not come from Hadoop, such as a proxy's.
type statusError struct {
	code   int
	status string
}

func (e statusError) Error() string { return "the server answers " + e.status }

func isException(err error, name string) bool {
	refusal, ok := errors.AsType[*remoteException](err)
	return ok && refusal.Exception == name
}

func (h *webHDFS) request(ctx context.Context, method, to string, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, to, body)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/octet-stream")
	resp, err := h.client.Do(req)
	if err != nil || resp.StatusCode < http.StatusMultipleChoices || resp.StatusCode == http.StatusTemporaryRedirect {
		return resp, shortError(err)
	}
	defer resp.Body.Close()
	var refusal struct{ RemoteException *remoteException }
	if json.NewDecoder(io.LimitReader(resp.Body, maxRefusalBytes)).Decode(&refusal) != nil ||
		refusal.RemoteException == nil {
		return nil, statusError{resp.StatusCode, resp.Status}
	}
	return nil, refusal.RemoteException
}

// ask sends an operation, and retries while the server is busy.
func (h *webHDFS) ask(ctx context.Context, method, file string, query url.Values) (*http.Response, error) {
	for try := 1; ; try++ {
		resp, err := h.askActive(ctx, method, file, query)
		// Other statuses are not retried, because a rename may already have happened.
		refused, _ := errors.AsType[statusError](err)
		again := refused.code == http.StatusTooManyRequests || refused.code == http.StatusServiceUnavailable ||
			isException(err, "RetriableException")
		if !again || try == tries || !wake.After(ctx, pause(try)) {
			return resp, err
		}
	}
}

// askActive sends an operation to the first name node that is up and not on standby.
func (h *webHDFS) askActive(ctx context.Context, method, file string,
	query url.Values) (resp *http.Response, err error) {
	if h.user != "" {
		query.Set("user.name", h.user)
	}
	// Hadoop reads a bare '+' as a space, and ';' as the start of a parameter.
	escaped := strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(file))
	first := int(h.active.Load())
	for i := range h.nameNodes {
		node := (first + i) % len(h.nameNodes)
		base := strings.TrimRight(h.nameNodes[node], "/")
		resp, err = h.request(ctx, method, base+"/webhdfs/v1"+escaped+"?"+query.Encode(), nil)
		_, refused := errors.AsType[*remoteException](err)
		if err == nil || refused && !isException(err, "StandbyException") {
			h.active.Store(uint32(node))
			break
		}
	}
	return resp, err
}

// askJSON leaves answer as it is if the response is empty.
func (h *webHDFS) askJSON(ctx context.Context, method, file string, query url.Values, answer any) error {
	resp, err := h.ask(ctx, method, file, query)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answers %s", resp.Status)
	}
	if err := json.NewDecoder(io.LimitReader(resp.Body, maxAnswerBytes)).Decode(answer); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func (h *webHDFS) Get(ctx context.Context, key string, to io.Writer) error {
	resp, err := h.ask(ctx, http.MethodGet, path.Join(h.root, key), url.Values{"op": {"OPEN"}})
	if isException(err, "FileNotFoundException") {
		aside, missing := h.ask(ctx, http.MethodGet, previous(path.Join(h.root, key)), url.Values{"op": {"OPEN"}})
		if missing == nil {
			resp, err = aside, nil
		}
	}
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answers %s", resp.Status)
	}
	_, err = io.Copy(to, resp.Body)
	return err
}

func (h *webHDFS) List(ctx context.Context, folder string) (found []storage.Object, _ error) {
	for pending := []string{""}; len(pending) > 0; pending = pending[1:] {
		var answer struct {
			FileStatuses struct{ FileStatus []fileStatus }
		}
		err := h.askJSON(ctx, http.MethodGet, path.Join(h.root, folder, pending[0]),
			url.Values{"op": {"LISTSTATUS"}}, &answer)
		if err != nil && !isException(err, "FileNotFoundException") {
			return nil, err
		}
		present := map[string]bool{}
		for _, entry := range answer.FileStatuses.FileStatus {
			present[entry.PathSuffix] = true
		}
		for _, entry := range answer.FileStatuses.FileStatus {
			if name, aside := strings.CutPrefix(entry.PathSuffix, previousPrefix); aside && !present[name] {
				entry.PathSuffix = name
			}
			switch name := path.Join(pending[0], entry.PathSuffix); {
			case entry.PathSuffix == "": // the folder is a file
			case entry.Type == "DIRECTORY":
				pending = append(pending, name)
			case entry.Type == "FILE":
				found = append(found, storage.Object{
					Name: name, Size: entry.Length, Stored: time.UnixMilli(entry.ModificationTime),
					Mode: entry.mode().Perm(),
				})
			}
		}
		if len(found)+len(pending) > storage.MaxFiles {
			return nil, storage.ErrTooMany
		}
	}
	return found, nil
}

func (h *webHDFS) Close() error {
	h.client.CloseIdleConnections()
	return nil
}
