package clustertest

import (
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
)

// hdfsUser is the only user whom a webHDFS lets in.
const hdfsUser = "trainer"

// webHDFS serves a folder as Hadoop's "WebHDFS REST API" page describes: the name
// node redirects reads and writes, and a file can be seen while it is written.
type webHDFS struct {
	dir string
	// A standby refuses everything. A gateway, as HttpFS, ignores renameoptions.
	standby, gateway bool
}

func hdfsRefuse(w http.ResponseWriter, status int, exception, message string) {
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"RemoteException": map[string]string{"exception": exception, "message": message}})
}

func (h webHDFS) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	name, known := strings.CutPrefix(r.URL.Path, "/webhdfs/v1/")
	file, op := filepath.Join(h.dir, name), r.Method+" "+query.Get("op")
	_, missing := os.Stat(file)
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
		h.create(w, file, r.Body)
	case op == "GET OPEN":
		http.ServeFile(w, &http.Request{Method: http.MethodGet, URL: &url.URL{}}, file)
	case op == "GET LISTSTATUS":
		h.list(w, file)
	case op == "PUT RENAME":
		h.rename(w, file, filepath.Join(h.dir, query.Get("destination")), query.Get("renameoptions") == "OVERWRITE" && !h.gateway)
	case op == "DELETE DELETE":
		_ = json.NewEncoder(w).Encode(map[string]bool{"boolean": os.Remove(file) == nil})
	default:
		hdfsRefuse(w, http.StatusBadRequest, "IllegalArgumentException", "Invalid value for webhdfs parameter \"op\"")
	}
}

func (webHDFS) create(w http.ResponseWriter, path string, data io.Reader) {
	_ = os.MkdirAll(filepath.Dir(path), 0o700) // or the next step fails
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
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
			kind := map[bool]string{true: "DIRECTORY", false: "FILE"}[info.IsDir()]
			statuses = append(statuses, map[string]any{
				"pathSuffix": info.Name(), "type": kind, "length": info.Size(), "modificationTime": info.ModTime().UnixMilli(),
			})
		}
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"FileStatuses": map[string]any{"FileStatus": statuses}})
}
