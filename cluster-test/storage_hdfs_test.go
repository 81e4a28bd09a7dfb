package clustertest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/jobfile"
	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/testkit/needs"
)

// hdfsUser is the only user whom a webHDFS lets in.
const hdfsUser = "trainer"

// webHDFS serves a folder as Hadoop's "WebHDFS REST API" page describes: the name
// node redirects reads and writes, and a file can be seen while it is written.
type webHDFS struct {
	dir string
	// A standby refuses everything. A gateway, as HttpFS, ignores renameoptions.
	standby, gateway bool
	// refuseRename, if set, says which files cannot be renamed.
	refuseRename func(name string) bool
}

func hdfsRefuse(w http.ResponseWriter, status int, exception, message string) {
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"RemoteException": map[string]string{"exception": exception,
		"message": message}})
}

func (h webHDFS) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	name, known := strings.CutPrefix(r.URL.Path, "/webhdfs/v1/")
	file, op := filepath.Join(h.dir, name), r.Method+" "+query.Get("op")
	info, missing := os.Stat(file)
	permission, _ := strconv.ParseUint(cmp.Or(query.Get("permission"), "755"), 8, 9)
	mode := fs.FileMode(permission)
	switch {
	case !known:
		http.NotFound(w, r)
	case h.standby:
		hdfsRefuse(w, http.StatusForbidden, "StandbyException", "not the active name node")
	case query.Get("user.name") != hdfsUser:
		hdfsRefuse(w, http.StatusForbidden, "AccessControlException", "Permission denied: user="+query.Get("user.name"))
	case missing != nil && r.Method == http.MethodGet:
		hdfsRefuse(w, http.StatusNotFound, "FileNotFoundException", "File does not exist: /"+name)
	case (op == "PUT CREATE" || op == "GET OPEN") && !query.Has("datanode"):
		w.Header().Set("Location", "http://"+r.Host+r.RequestURI+"&datanode=1")
		w.WriteHeader(http.StatusTemporaryRedirect)
	case op == "PUT CREATE":
		h.create(w, file, mode, r.Body)
	case op == "PUT MKDIRS":
		_ = json.NewEncoder(w).Encode(map[string]bool{"boolean": os.MkdirAll(file, mode) == nil})
	case op == "PUT SETPERMISSION":
		_ = os.Chmod(file, mode) // the test looks at the result
	case op == "GET GETFILESTATUS":
		_ = json.NewEncoder(w).Encode(map[string]any{"FileStatus": hdfsStatus(info)})
	case op == "PUT RENAME" && h.refuseRename != nil && h.refuseRename(filepath.Base(file)):
		_ = json.NewEncoder(w).Encode(map[string]bool{"boolean": false})
	case op == "GET OPEN":
		http.ServeFile(w, &http.Request{Method: http.MethodGet, URL: &url.URL{}}, file)
	case op == "GET LISTSTATUS":
		h.list(w, file)
	case op == "PUT RENAME":
		h.rename(w, file, filepath.Join(h.dir, query.Get("destination")), query.Get("renameoptions") == "OVERWRITE" &&
			!h.gateway)
	case op == "DELETE DELETE":
		_ = json.NewEncoder(w).Encode(map[string]bool{"boolean": os.Remove(file) == nil})
	default:
		hdfsRefuse(w, http.StatusBadRequest, "IllegalArgumentException", "Invalid value for webhdfs parameter \"op\"")
	}
}

func (webHDFS) create(w http.ResponseWriter, path string, mode fs.FileMode, data io.Reader) {
	_ = os.MkdirAll(filepath.Dir(path), 0o755) // or the next step fails
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err == nil {
		defer file.Close()
		_, err = io.Copy(file, data)
	}
	if err != nil {
		hdfsRefuse(w, http.StatusForbidden, "IOException", err.Error())
		return
	}
	w.WriteHeader(http.StatusCreated)
}

func (webHDFS) rename(w http.ResponseWriter, from, to string, overwrite bool) {
	if _, missing := os.Stat(to); !overwrite {
		_ = json.NewEncoder(w).Encode(map[string]bool{"boolean": missing != nil && os.Rename(from, to) == nil})
	} else if err := os.Rename(from, to); err != nil {
		hdfsRefuse(w, http.StatusForbidden, "IOException", err.Error())
	}
}

func (webHDFS) list(w http.ResponseWriter, folder string) {
	statuses := []map[string]any{}
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			statuses = append(statuses, hdfsStatus(info))
		}
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"FileStatuses": map[string]any{"FileStatus": statuses}})
}

func hdfsStatus(info fs.FileInfo) map[string]any {
	return map[string]any{
		"pathSuffix": info.Name(), "type": map[bool]string{true: "DIRECTORY", false: "FILE"}[info.IsDir()],
		"length": info.Size(), "modificationTime": info.ModTime().UnixMilli(),
		"permission": strconv.FormatUint(uint64(info.Mode().Perm()), 8),
	}
}

// serve returns the block that names the server, and puts muster-sync on PATH.
func (h webHDFS) serve(t *testing.T) string {
	binary(t)
	require.NoError(t, buildSync())
	t.Setenv("PATH", binaryDir+":"+os.Getenv("PATH"))
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return fmt.Sprintf("type: hdfs, hdfs_url: '%s', hdfs_path: /runs, user: %s", server.URL, hdfsUser)
}

func TestHDFSAndItsDownloadsKeepPrivateFilesPrivate(t *testing.T) {
	needs.Integration(t)
	from, down, hdfs := t.TempDir(), t.TempDir(), webHDFS{dir: t.TempDir()}
	block := hdfs.serve(t)
	require.NoError(t, errors.Join(
		os.Chmod(from, 0o755), os.MkdirAll(filepath.Join(hdfs.dir, "runs/x/was-open"), 0o755),
		os.Mkdir(filepath.Join(from, "closed"), 0o700), os.Mkdir(filepath.Join(from, "was-open"), 0o700),
	))
	files := []string{"private", "closed/a", "was-open/a"}
	for _, name := range files {
		require.NoError(t, os.WriteFile(filepath.Join(from, name), []byte("x"), 0o600))
	}
	mirror := outputs.Mirror{
		Dir: from, Folders: []string{"."}, To: "x", Grows: func(string) bool { return false },
		Open: func(ctx context.Context) (storage.Store, error) {
			parsed, _, err := jobfile.ReadStorage(storageFile(t, block))
			require.NoError(t, err)
			return storage.Open(ctx, storage.Config{Block: parsed})
		},
	}
	_, err := mirror.Copy(testContext(t), 0)
	require.NoError(t, err)
	start(t, musterSync("down", "x", down, "--storage", storageFile(t, block))).succeed()
	mode := func(elem ...string) fs.FileMode {
		info, err := os.Stat(filepath.Join(elem...))
		require.NoError(t, err)
		return info.Mode().Perm()
	}
	for _, name := range files {
		assert.Equal(t, fs.FileMode(0o600), mode(hdfs.dir, "runs/x", name), name)
		assert.Equal(t, fs.FileMode(0o600), mode(down, name), name)
	}
	for _, name := range []string{"closed", "was-open"} {
		assert.Equal(t, fs.FileMode(0o700), mode(hdfs.dir, "runs/x", name), name)
	}
}

func TestAFailedRenameOnHttpFSKeepsTheStoredFile(t *testing.T) {
	needs.Integration(t)
	var refused atomic.Value
	refused.Store("nothing")
	hdfs := webHDFS{dir: t.TempDir(), gateway: true, refuseRename: func(name string) bool {
		return regexp.MustCompile(refused.Load().(string)).MatchString(name)
	}}
	ctx, store := testContext(t), openStorage(t, hdfs.serve(t))
	put := func(text string) error { return store.Put(ctx, "last.pt", 0, strings.NewReader(text)) }
	assertStored := func(want string) {
		t.Helper()
		found, err := store.List(ctx, "")
		require.NoError(t, err)
		require.Len(t, found, 1)
		var got strings.Builder
		require.NoError(t, store.Get(ctx, found[0].Name, &got))
		assert.Equal(t, "last.pt: "+want, found[0].Name+": "+got.String())
	}
	require.NoError(t, put("good"))

	refused.Store("partial-[A-Z2-7]") // the draft
	require.Error(t, put("newer"))
	assertFiles(t, hdfs.dir, map[string]string{"runs/last.pt": "good"})

	refused.Store("partial") // nor can the old file be put back
	for range 2 {
		require.Error(t, put("newer"))
		assertStored("good")
	}

	refused.Store("nothing")
	for _, text := range []string{"newer", "newest"} {
		require.NoError(t, put(text))
		assertStored(text)
	}
	left, err := os.ReadDir(filepath.Join(hdfs.dir, "runs"))
	require.NoError(t, err)
	assert.Len(t, left, 1)
}
