package remote

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"strconv"

	"github.com/muster/muster/internal/jobs/storage"
)

const (
	// previousPrefix marks a file that has been renamed to make way for its replacement. Until the replacement exists,
	// List and Get use it instead.
	previousPrefix = storage.DraftPrefix + "previous-"
	// hdfsWidest is WebHDFS's default mode, since it applies no umask.
	hdfsWidest = 0o755
)

var errNotRenamed = errors.New("the server will not rename the finished file")

func previous(file string) string { return path.Join(path.Dir(file), previousPrefix+path.Base(file)) }

type fileStatus struct {
	PathSuffix, Type, Permission string
	Length, ModificationTime     int64
}

// mode returns the Unix permission bits, including the sticky bit.
func (s fileStatus) mode() fs.FileMode {
	mode, _ := strconv.ParseUint(s.Permission, 8, 12) // zero is unknown
	return fs.FileMode(mode)
}

func withPermission(op string, mode fs.FileMode) url.Values {
	return url.Values{"op": {op}, "permission": {strconv.FormatUint(uint64(mode), 8)}}
}

func (h *webHDFS) stat(ctx context.Context, file string) (fileStatus, error) {
	var answer struct{ FileStatus fileStatus }
	err := h.askJSON(ctx, http.MethodGet, file, url.Values{"op": {"GETFILESTATUS"}}, &answer)
	return answer.FileStatus, err
}

// makeFolder creates a folder, or tightens the permissions of an existing one.
func (h *webHDFS) makeFolder(ctx context.Context, folder string, widest fs.FileMode) error {
	if made, ok := h.folders.Load(folder); ok && made == widest {
		return nil
	}
	put := func(folder, op string, mode fs.FileMode) error {
		return h.askJSON(ctx, http.MethodPut, folder, withPermission(op, mode), &struct{}{})
	}
	status, err := h.stat(ctx, folder)
	switch excess := status.mode().Perm() &^ widest; {
	case isException(err, "FileNotFoundException"):
		if err = put(path.Dir(folder), "MKDIRS", hdfsWidest); err == nil {
			err = put(folder, "MKDIRS", widest&hdfsWidest)
		}
	case err == nil && excess != 0:
		if err = put(folder, "SETPERMISSION", status.mode()&^excess); isException(err, "AccessControlException") {
			err = nil // the folder belongs to another user
		}
	}
	if err == nil {
		h.folders.Store(folder, widest)
	}
	return err
}

// Put writes a draft and renames it, since HDFS shows a file while it is being written.
func (h *webHDFS) Put(ctx context.Context, key string, _ int64, from io.Reader) error {
	permissions := storage.PermissionsOf(ctx)
	for _, folder := range permissions.FoldersOf(key) {
		if err := h.makeFolder(ctx, path.Join(h.root, folder.Name), folder.Mode); err != nil {
			return err
		}
	}
	file := path.Join(h.root, key)
	draft := path.Join(path.Dir(file), storage.DraftPrefix+rand.Text())
	redirect, err := h.ask(ctx, http.MethodPut, draft, withPermission("CREATE", permissions.File&hdfsWidest))
	if err != nil {
		return err
	}
	_ = redirect.Body.Close()
	dataNode, err := redirect.Location()
	if err != nil {
		return fmt.Errorf("the server answers %s, and names no data node", redirect.Status)
	}
	if err = h.write(ctx, dataNode.String(), from); err == nil {
		err = h.replace(ctx, draft, file)
	}
	if err != nil {
		ctx, cancel := cleanUpContext(ctx)
		defer cancel()
		_ = h.remove(ctx, draft) // listings omit drafts anyway
	}
	return err
}

func (h *webHDFS) write(ctx context.Context, dataNode string, from io.Reader) error {
	created, err := h.request(ctx, http.MethodPut, dataNode, io.NopCloser(from))
	if err != nil {
		return err
	}
	defer created.Body.Close()
	if created.StatusCode != http.StatusCreated {
		return fmt.Errorf("the data node answers %s", created.Status)
	}
	return nil
}

func (h *webHDFS) rename(ctx context.Context, from, to string, overwrite bool) error {
	query := url.Values{"op": {"RENAME"}, "destination": {to}}
	if overwrite {
		query.Set("renameoptions", "OVERWRITE")
	}
	answer := struct{ Boolean bool }{true} // a name node that overwrites answers nothing
	if err := h.askJSON(ctx, http.MethodPut, from, query, &answer); err != nil || answer.Boolean {
		return err
	}
	return errNotRenamed
}

func (h *webHDFS) replace(ctx context.Context, draft, file string) error {
	if err := h.rename(ctx, draft, file, true); !errors.Is(err, errNotRenamed) {
		return err
	}
	// An HttpFS gateway does not overwrite. If the file is missing, the one renamed earlier is the only copy.
	if status, err := h.stat(ctx, file); err != nil || status.Type != "FILE" {
		return errNotRenamed
	}
	aside := previous(file)
	if err := h.remove(ctx, aside); err != nil {
		return err
	}
	err := h.rename(ctx, file, aside, false)
	if err == nil {
		err = h.rename(ctx, draft, file, false)
	}
	ctx, cancel := cleanUpContext(ctx)
	defer cancel()
	if err != nil {
		_ = h.rename(ctx, aside, file, false) // if this fails, List and Get read it under the other name
		return err
	}
	_ = h.remove(ctx, aside) // listings omit it anyway
	return nil
}

func (h *webHDFS) remove(ctx context.Context, file string) error {
	return h.askJSON(ctx, http.MethodDelete, file, url.Values{"op": {"DELETE"}}, &struct{}{})
}
